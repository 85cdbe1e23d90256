import gguf
import pytest

from manyheads import ManyheadsError
from manyheads.plan import Keep, LayerPlan, Plan
from manyheads.runtimes.registry import RUNTIMES, require_runs, runtimes_for, shape_rules

SHAPE = {"hidden_size": 48, "num_attention_heads": 6, "head_dim": 8}


@pytest.mark.parametrize(
    ("runtime", "config", "uniform", "counts"),
    [
        ("llama.cpp", {"model_type": "manyheads_llama"}, False, [0, 1, 2, 3, 4, 5, 6]),
        ("llama.cpp", {"model_type": "llama", "attention_bias": True}, False, [1, 2, 3, 4, 5, 6]),
        ("llama.cpp", {"model_type": "qwen3"}, True, [1, 2, 3, 4, 5, 6]),
        ("vllm", {"model_type": "llama"}, True, [1, 2, 3, 4, 5, 6]),
        ("vllm", {"model_type": "gemma2"}, True, [1, 2, 3, 4, 6]),
        ("vllm", {"model_type": "qwen2"}, True, [6]),
    ],
)
def test_the_head_counts_that_a_runtime_loads(runtime, config, uniform, counts):
    rules = shape_rules(runtime, SHAPE | config)
    assert rules.same_in_every_layer == uniform
    assert [heads for heads in range(7) if rules.allows(1, heads, min(heads, 1))] == counts
    assert not rules.allows(0, 0, 0)
    assert not rules.allows(1, 6, 4)


@pytest.mark.parametrize(("runtime", "named"), [("vllm", "gpt2"), ("ollama", "llama.cpp or vllm")])
def test_an_unknown_family_or_runtime_is_refused(runtime, named):
    with pytest.raises(ManyheadsError, match=named):
        shape_rules(runtime, SHAPE | {"model_type": "gpt2"})


def plan_with(*groups, window=None):
    """Each layer is given by the KV head that each of its heads reads."""
    return Plan(
        tuple(
            LayerPlan(f"L{index}", 8, 6, tuple(range(len(reads))), reads, (Keep(window),) * len(set(reads)))
            for index, reads in enumerate(groups)
        )
    )


EVEN, UNEVEN = (0, 0, 1, 1), (0, 0, 1)


@pytest.mark.parametrize(
    ("plan", "model_type", "names"),
    [
        (plan_with(EVEN, EVEN), "llama", "transformers llama.cpp onnx vllm"),
        (plan_with(EVEN, UNEVEN), "manyheads_llama", "transformers llama.cpp onnx vllm"),
        (plan_with(EVEN, EVEN), "manyheads_gpt2", "transformers onnx vllm"),
        (plan_with(EVEN, EVEN, window=8), "manyheads_llama", "transformers vllm"),
        (plan_with(EVEN, EVEN, window=8), "manyheads_lfm2", "transformers"),
    ],
)
def test_the_runtimes_that_run_a_plan(plan, model_type, names):
    config = SHAPE | {"model_type": model_type, "manyheads": plan.to_record()}
    assert [runtime.name for runtime in runtimes_for(plan, config)] == names.split()


def test_a_shape_loads_only_with_equal_groups_in_each_layer():
    rules = shape_rules("llama.cpp", {"model_type": "llama"})
    assert rules.loads(plan_with(EVEN, (), (0, 0, 0)))
    assert not rules.loads(plan_with(EVEN, (0, 0, 0, 1)))
    assert not shape_rules("llama.cpp", {"model_type": "qwen3"}).loads(plan_with(EVEN, (0, 0)))


def test_a_windowed_model_is_pointed_to_llama_cpps_own_quantised_cache():
    with pytest.raises(ManyheadsError, match="-ctk q8_0 -ctv q8_0") as refusal:
        require_runs(RUNTIMES["llama.cpp"], plan_with(EVEN, window=8), SHAPE | {"model_type": "llama"}, "m")
    assert "share" not in str(refusal.value)


def test_llama_cpps_cache_types_have_the_sizes_of_its_own_library():
    for cache in RUNTIMES["llama.cpp"].cache_types:
        numbers, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[cache.name.upper()]]
        assert (cache.block, cache.number_bytes) == (numbers, size / numbers)
