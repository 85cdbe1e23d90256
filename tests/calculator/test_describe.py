import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.api.calc import calc
from manyheads.calculator.configs.describe import describe_attention
from manyheads.calculator.configs.families import FAMILIES
from manyheads.errors import ManyheadsError
from manyheads.plan import WIDTHS, Keep, Plan
from manyheads.report.page.cache import cache_data

PLAIN = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
LLAMA = PLAIN | {"model_type": "llama"}
NEW = PLAIN | {"model_type": "brand_new", "architectures": ["BrandNewForCausalLM"]}
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 2}
T5 = {"model_type": "t5", "d_model": 32, "num_heads": 4, "d_kv": 8, "num_layers": 1}


def without(config, name):
    return {key: value for key, value in config.items() if key != name}


def pruned(config, d_head, layers, version=1):
    record = {
        "format_version": version,
        "d_head": d_head,
        "layers": {
            name: {"heads": list(range(len(kv))), "kv_of_head": kv, "original_heads": 4}
            for name, kv in layers.items()
        },
    }
    return config | {"model_type": f"manyheads_{config['model_type']}", "manyheads": record}


def cached(config):
    return {layer.name: layer.cached_values for layer in describe_attention(config).layers}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "lacks hidden_size"),
        (without(GPT2, "n_head"), "lacks num_attention_heads"),
        (without(LLAMA, "num_key_value_heads") | {"model_type": "qwen2"}, "lacks num_key_value_heads"),
        (GPT2 | {"num_attention_heads": 6}, "num_attention_heads (6) and n_head (12) disagree"),
        (T5 | {"num_attention_heads": 2}, "num_heads (4) and num_attention_heads (2) disagree"),
        (GPT2 | {"n_head": "12"}, "n_head is '12'"),
        (GPT2 | {"n_head": True}, "n_head is True"),
        (GPT2 | {"n_embd": float("inf")}, "n_embd is inf"),
        (GPT2 | {"n_layer": 10_001}, "the limit is 10,000"),
        (GPT2 | {"n_head": 10}, "use 8 or 12 heads"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads cannot work"),
        (LLAMA | {"sliding_window": -1}, "sliding_window is -1"),
        (LLAMA | {"layer_types": ["full_attention"]}, "a list of 2 entries"),
        (LLAMA | {"layer_types": ["full_attention", "psychic"]}, "layer_types is 'psychic'"),
        (LLAMA | {"layer_types": ["sliding_attention"] * 2}, "lacks sliding_window"),
        (LLAMA | {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        (LLAMA | {"kv_lora_rank": 64}, "kv_lora_rank is 64"),
        ({"model_type": "llava", "text_config": LLAMA | {"head_dim": 0}}, "text_config.head_dim is 0"),
        (without(NEW, "num_key_value_heads"), "lacks num_key_value_heads"),
        (NEW | {"kv_compression": 4}, "kv_compression is 4"),
        (NEW | {"sliding_window": 128}, "sliding_window is 128"),
        (NEW | {"architectures": ["BrandNewForMaskedLM"]}, "model_type is 'brand_new'"),
        (pruned(GPT2, 64, {}, version=99), "format_version 99"),
        (pruned(GPT2, 64, {"L0": [0]}), "attention layer L1"),
        (pruned(GPT2, 64, {"L0": [0], "L1": [0], "L2": [0]}), "attention layer L2"),
        (pruned(GPT2, 64, {"L0": [0], "L1": [0, 2]}), "kv_of_head of L1"),
        (LLAMA | {"use_output_gate": True}, "use_output_gate is True, which may change the count"),
        (LLAMA | {"v_head_dim": 8}, "v_head_dim is 8"),
        (LLAMA | {"num_loops": 2}, "num_loops is 2"),
        (NEW | {"total_ut_steps": 4}, "total_ut_steps is 4"),
        (NEW | {"H_cycles": 2}, "H_cycles is 2"),
    ],
)
def test_what_cannot_be_read_with_certainty_is_refused_by_its_field(config, words):
    with pytest.raises(ManyheadsError, match=re.escape(words)):
        describe_attention(config)


def test_a_new_family_with_only_the_usual_fields_is_read_and_says_so():
    shape = describe_attention(NEW | {"sliding_window": 128, "use_sliding_window": False, "rope_theta": 1e4})
    assert shape.layers == describe_attention(LLAMA).layers
    assert "checked against" in shape.notes[0]


def test_a_nested_config_may_leave_out_its_familys_defaults():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    layers = describe_attention({"model_type": "gemma3", "text_config": text}).layers
    assert {(layer.heads, layer.kv_heads, layer.d_head) for layer in layers} == {(8, 4, 256)}
    assert [layer.index for layer in layers if not layer.window] == [5, 11, 17, 23, 29]


def test_half_of_an_encoder_decoder():
    assert cached(T5) == {"enc.L0": 0, "dec.L0": 64, "cross.L0": 64}
    assert cached(T5 | {"architectures": ["T5EncoderModel"]}) == {"L0": 0}


def test_a_pruned_checkpoint_has_the_heads_of_its_record():
    config = pruned(GPT2, 64, {"L0": [0, 0, 1], "L1": []})
    assert cached(config) == {"L0": 2 * 2 * 64, "L1": 2}
    result = calc(config)
    assert (result.d_head, result.cache_bytes_per_token) == (64, 2 * 258)
    assert result.attention_parameters == 2 * 768 * 64 * (3 + 2)
    assert result.attention_parameters_per_layer is None
    assert [design["name"] for design in result.to_dict()["designs"]] == [
        "mixed",
        "one wide head",
        "MHA",
        "MQA",
    ]


def test_only_a_decoder_layer_without_heads_keeps_a_placeholder():
    config = pruned(T5, 8, {"enc.L0": [], "dec.L0": [], "cross.L0": []})
    assert cached(config) == {"enc.L0": 0, "dec.L0": 2, "cross.L0": 0}
    assert "Cache" in calc(config)._repr_html_()


FIELDS = """
    hidden_size num_attention_heads num_key_value_heads num_hidden_layers head_dim sliding_window layer_types
    use_sliding_window per_layer_config text_config manyheads attn_config block_types layers_block_type
    hybrid_override_pattern no_rope_layers indexer_types architectures model_type is_decoder q_lora_rank
    add_cross_attention use_bidirectional_attention local_attention num_kv_shared_layers
"""
NEEDED = """
    head_dim q_lora_rank kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim index_topk index_n_heads
    index_head_dim local_attention num_kv_shared_layers global_head_dim attention_window_size num_layers
"""
ENOUGH_FOR_MOST = PLAIN | dict.fromkeys(NEEDED.split(), 2)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 8)
    | st.floats()
    | st.sampled_from(["", "*", "full_attention"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["0", "x"]), inner),
    max_leaves=3,
)


@settings(max_examples=400)
@given(st.sampled_from(sorted(FAMILIES)), st.dictionaries(st.sampled_from(FIELDS.split()), JSON, max_size=2))
def test_any_damage_ends_in_an_answer_or_a_refusal(family, damage):
    config = ENOUGH_FOR_MOST | {"model_type": family} | damage
    if FAMILIES[family].kind != "latent":
        del config["kv_lora_rank"]
    try:
        result = calc(config, memory="1GiB")
    except ManyheadsError:
        return
    assert isinstance(result.to_dict()["cache_bytes"], int)
    assert "<table>" in result._repr_html_()


def windowed(config, keeps):
    config = pruned(config, 64, {"L0": [0, 0, 0, 1], "L1": [0, 0, 1, 1]})
    plan = Plan.from_record(config["manyheads"], dict.fromkeys(("L0", "L1"), config.get("sliding_window")))
    plan = plan.with_keeps([*keeps, Keep(), Keep()])
    return config | {"manyheads": plan.to_record()}, plan


BITS = st.none() | st.tuples(*[st.sampled_from(WIDTHS)] * 2)
KEEPS = st.just(Keep()) | st.builds(Keep, st.integers(1, 80), BITS)


@given(st.tuples(KEEPS, KEEPS), st.none() | st.integers(1, 80), st.integers(1, 150))
def test_calc_and_the_page_give_the_bytes_of_a_checkpoints_plan(keeps, sliding, context):
    config, plan = windowed(PLAIN | {"model_type": "mistral", "sliding_window": sliding}, keeps)
    result = calc(config, context=context)
    assert result.cache_bytes == plan.cache_bytes(context)
    if plan.is_windowed:
        assert result.cache_bytes_per_token == round(plan.cache_bytes(context) / context)
    [parts] = (design["parts"] for design in cache_data(config)["designs"] if design["current"])
    for dtype, size in (("bf16", 2), ("fp32", 4)):
        shown = sum(part["bytes"][dtype] * min(context, part["most_tokens"] or context) for part in parts)
        assert shown == plan.cache_bytes(context, size)

    whole = min(context, sliding or context)
    first, second = (
        min(whole, 4 + keep.window) if keep.window and not keep.bits else whole for keep in keeps
    )
    scores = 3 * first + second + 4 * whole
    assert result.flops_per_token == 2 * result.attention_parameters + 4 * 64 * scores
    fitting = calc(config, memory=result.cache_bytes).to_dict()["max_context"]
    assert fitting is None or fitting == context


def test_a_windowed_model_stands_beside_the_designs_without_windows():
    config, plan = windowed(LLAMA, [Keep(12), Keep(8, (4, 2))])
    result = calc(config, context=100).to_dict()
    designs = {design["name"]: design for design in result["designs"]}
    assert [name for name, design in designs.items() if design["current"]] == ["windowed"]
    assert designs["GQA-2"]["cache_bytes"] == result["cache_bytes_uncapped"] == 100 * 4 * 256
    assert [layer["kv_head_tokens"] for layer in result["layers"]] == [
        [Keep(12).exact_tokens(100), None],
        None,
    ]
    assert [layer["kv_head_bits"] for layer in result["layers"]] == [[None, [4, 2]], None]
    assert result["cache_bytes_per_token_past_window"] == plan.cache_bytes(101) - plan.cache_bytes(100)


def fault(name):
    return calc(Path(__file__).parents[1] / "faults" / name).to_dict()


def test_layers_that_are_stated_in_other_words():
    pattern = fault("layer-pattern.json")
    assert pattern["cache_bytes_per_token_past_window"] == 23_040
    assert pattern["cache_bytes"] == 23_040 * pattern["context"] + 199_680 * 128
    assert [layer["kv_heads"] for layer in fault("per-layer-blocks.json")["layers"]] == [8, 16, 8]
    assert fault("per-layer-blocks.json")["cache_bytes_per_token"] == 16_384
    four = PLAIN | {"num_hidden_layers": 4, "sliding_window": 8}
    exaone = describe_attention(four | {"model_type": "exaone4", "sliding_window_pattern": "LLG"})
    assert [layer.window for layer in exaone.layers] == [8, 8, None, 8]
    assert list(cached(PLAIN | {"model_type": "minimax_text_01", "attn_type_list": [0, 1]})) == ["L1"]


def test_an_output_gate_is_counted():
    result = fault("output-gate.json")
    assert result["cache_bytes_per_token"] == 27_648
    assert result["layers"][0]["projections"]["W_gate"]["fused"] == [7168, 96 * 128]
    assert "not counted: the config lacks" in " ".join(result["notes"])


def test_each_pass_over_looped_layers_has_a_cache_of_its_own_and_the_same_weights():
    result = fault("looped-layers.json")
    assert result["cache_bytes_per_token"] == 786_432
    assert result["attention_parameters"] == 24 * 4 * 2048**2


def test_a_text_model_is_found_at_any_depth():
    assert fault("nested-twice.json")["cache_bytes_per_token"] == 57_344
    inner = {"thinker_config": {"text_config": without(NEW, "architectures")}}
    assert cached({"architectures": ["OmniForConditionalGeneration"], **inner}) == cached(LLAMA)


def test_a_field_that_is_known_to_change_nothing_is_no_refusal():
    assert calc(LLAMA | {"attention_dropout": 0.1, "rope_theta": 1e4, "num_beam_groups": 1}).notes == []
    assert "num_key_value_heads" in calc(GPT2 | {"num_key_value_heads": 1}).notes[0]


def test_a_refusal_quotes_little_of_a_long_field():
    with pytest.raises(ManyheadsError) as refusal:
        calc(NEW | {"blocks": [{"attention": {"a": [1] * 9, "b": "c" * 99}}] * 80})
    assert len(str(refusal.value)) < 250


def test_a_hybrids_fixed_state_counts_against_memory():
    config = PLAIN | {"model_type": "lfm2", "full_attn_idxs": [1], "conv_L_cache": 3}
    state = 3 * 256 * 2
    result = calc(config, context=10, batch=2, memory=2 * (state + 7 * 512)).to_dict()
    assert (result["state_bytes_per_sequence"], result["state_bytes"]) == (state, 2 * state)
    assert (result["max_context"], result["max_batch"]) == (7, 1)
