import pytest

from manyheads import ManyheadsError
from manyheads.runtimes.shapes import shape_rules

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
