"""With `fit="none"`, a pruned model is the masked model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import manyheads
from manyheads import ManyheadsError
from manyheads.models.discovery import find_layers

from support.tiny import DECODERS, ENCODER_DECODERS, FAMILIES, tiny_inputs, tiny_model, tiny_multimodal_gemma

UNEVEN = ["L0H1", "L1H0", "L1H1", "L1H3"]
UNEVEN_TWO_SIDED = [
    "enc.L0H0",
    "enc.L1H2",
    "enc.L1H3",
    "dec.L0H1",
    "dec.L1H0",
    "cross.L0H3",
    "cross.L1H1",
    "cross.L1H2",
]


def sliced(model, heads, **keywords):
    return manyheads.prune(model, remove_heads=heads, fit="none", **keywords)


def whole_layers(*names):
    return [f"{name}H{head}" for name in names for head in range(4)]


def assert_equals_masking(model, heads, pruned):
    inputs = tiny_inputs(model)
    with manyheads.mask(model, heads):
        expected = model(**inputs).logits
    torch.testing.assert_close(pruned(**inputs).logits, expected, atol=1e-5, rtol=1e-5)


def counts(model):
    return [len(layer.head_ids) for layer in find_layers(model)]


@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize("family", FAMILIES)
def test_pruned_logits_equal_masked_logits_also_after_saving(family, backend, tmp_path):
    model = tiny_model(family, backend=backend)
    heads = UNEVEN_TWO_SIDED if family in ENCODER_DECODERS else UNEVEN
    edited = sliced(model, heads)
    assert (edited.format, sorted(edited.removed)) == ("bundled", sorted(heads))
    assert edited.after.parameters == edited.model.num_parameters() < model.num_parameters()
    assert_equals_masking(model, heads, edited.model)
    edited.save(tmp_path / "out")
    reloaded = manyheads.load(tmp_path / "out", device="cpu")
    reloaded.set_attn_implementation(model.config._attn_implementation)
    assert_equals_masking(model, heads, reloaded)


@settings(max_examples=15)
@given(st.sampled_from(["gpt_neox", "qwen2", "t5"]), st.data())
def test_pruning_twice_equals_pruning_the_union(family, data):
    model = tiny_model(family)
    ids = [str(head) for layer in find_layers(model) for head in layer.heads]
    first, second = (data.draw(st.lists(st.sampled_from(ids[1:]), min_size=1, max_size=9)) for _ in range(2))
    assert_equals_masking(model, first + second, sliced(sliced(model, first).model, second).model)


def test_ids_stay_the_originals_and_a_head_that_is_gone_is_skipped(tmp_path):
    sliced(tiny_model("gpt2", num_hidden_layers=4), "L0H1, L1H2, L1H3").save(tmp_path / "once")
    assert counts(manyheads.load(tmp_path / "once", device="cpu")) == [3, 2, 4, 4]
    again = sliced(tmp_path / "once", "L1H1 L1H2 L3H2")
    assert again.removed == ["L1H1", "L3H2"]
    assert "L1H2" in again.notes[0]
    again.save(tmp_path / "twice")
    twice = manyheads.load(tmp_path / "twice", device="cpu")
    assert [layer.head_ids for layer in find_layers(twice)] == [(0, 2, 3), (0,), (0, 1, 2, 3), (0, 1, 3)]
    assert [edit["removed"] for edit in twice.config.manyheads["edits"]] == [
        ["L0H1", "L1H2", "L1H3"],
        ["L1H1", "L3H2"],
    ]


@pytest.mark.parametrize("emptied", [False, True])
@pytest.mark.parametrize("family", DECODERS + ENCODER_DECODERS)
def test_generation_is_right_with_every_cache(family, emptied):
    model = tiny_model(family)
    if family in ENCODER_DECODERS:
        heads = whole_layers("enc.L0", "dec.L0", "cross.L0") if emptied else UNEVEN_TWO_SIDED
    else:
        heads = whole_layers("L0") if emptied else UNEVEN
    pruned = sliced(model, heads).model
    inputs = {name: rows.flip(1) for name, rows in tiny_inputs(model).items() if name != "decoder_input_ids"}
    inputs |= {
        "max_new_tokens": 7,
        "min_new_tokens": 7,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    with manyheads.mask(model, heads):
        greedy, beams = (model.generate(**inputs, num_beams=count, use_cache=False) for count in (1, 3))
    caches = [{}, {"use_cache": False}, {"cache_implementation": "static"}]
    caches += [{"cache_implementation": "static", "prefill_chunk_size": 4}] * (family in DECODERS)
    for cache in caches:
        torch.testing.assert_close(
            pruned.generate(**inputs, **cache).logits, greedy.logits, atol=1e-4, rtol=1e-4
        )
    assert torch.equal(pruned.generate(**inputs, num_beams=3).sequences, beams.sequences)


def test_a_kv_head_goes_with_its_last_query_head():
    edited = sliced(tiny_model("llama"), ["L0H0", "L1H2", "L1H3"])
    assert edited.groups == [[["L0H1"], ["L0H2", "L0H3"]], [["L1H0", "L1H1"]]]
    output = edited.model(torch.tensor([[5, 6, 7]]), use_cache=True)
    cache = output.get("cache") or output.past_key_values
    assert [tuple(layer.keys.shape) for layer in cache.layers] == [(1, 2, 3, 8), (1, 1, 3, 8)]
    assert (edited.before.cache_bytes_per_token, edited.after.cache_bytes_per_token) == (
        4 * 2 * 8 * 4,
        3 * 2 * 8 * 4,
    )


@pytest.mark.parametrize(
    ("family", "overrides", "heads", "class_name"),
    [
        *(
            (family, {}, ["L0H0", "L0H3", "L1H1", "L1H2"], None)
            for family in ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"]
        ),
        ("llama", {"num_key_value_heads": 4}, ["L0H0", "L1H2"], "MistralForCausalLM"),
        ("t5", {}, ["enc.L0H1", "enc.L1H1", "dec.L0H2", "dec.L1H2", "cross.L0H0", "cross.L1H3"], None),
    ],
)
def test_a_shape_that_a_stock_config_can_state_is_saved_as_stock(
    family, overrides, heads, class_name, tmp_path
):
    model = tiny_model(family, **overrides)
    edited = sliced(model, heads)
    edited.save(tmp_path / "out")
    assert edited.format == "stock"
    assert type(edited.model).__name__ == (class_name or type(model).__name__)
    assert not list((tmp_path / "out").glob("*.py"))
    assert_equals_masking(model, heads, type(edited.model).from_pretrained(tmp_path / "out"))
    more = str(find_layers(edited.model)[1].heads[-1])
    assert_equals_masking(model, [*heads, more], sliced(tmp_path / "out", [more]).model)


def test_a_llama_with_biases_cannot_pass_as_a_mistral():
    model = tiny_model("llama", num_key_value_heads=4, attention_bias=True)
    assert sliced(model, ["L0H0", "L1H2"]).format == "bundled"


@pytest.mark.parametrize("inplace", [False, True])
def test_dtype_ties_mode_and_requires_grad_are_preserved(inplace):
    model = tiny_model("gpt2").bfloat16().train()
    model.transformer.h[0].attn.c_proj.requires_grad_(False)
    flags = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    calls = []
    model.transformer.h[1].register_forward_hook(lambda *_: calls.append(1))
    pruned = sliced(model, UNEVEN, inplace=inplace).model
    assert (pruned is model) == inplace
    assert counts(model) == ([3, 1] if inplace else [4, 4])
    assert {name: parameter.requires_grad for name, parameter in pruned.named_parameters()} == flags
    assert {parameter.dtype for parameter in pruned.parameters()} == {torch.bfloat16}
    assert pruned.lm_head.weight is pruned.transformer.wte.weight
    assert pruned.training
    pruned(torch.tensor([[5, 6]]))
    assert len(calls) == inplace


def test_a_new_model_shares_no_memory_with_the_original():
    model = tiny_model("llama")
    pointers = {parameter.data_ptr() for parameter in model.parameters()}
    assert not pointers & {parameter.data_ptr() for parameter in sliced(model, UNEVEN).model.parameters()}


@pytest.mark.parametrize("family", ["albert", "cohere"])
def test_shared_weights_and_norms_across_heads_are_refused(family):
    with pytest.raises(ManyheadsError, match=f"{family} is not in the family table"):
        sliced(tiny_model(family, "Base"), ["L0H0"])


def test_quantised_weights_are_refused():
    model = tiny_model("llama")
    projection = model.model.layers[0].self_attn.q_proj
    projection.weight = torch.nn.Parameter(projection.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(ManyheadsError, match="quantised"):
        sliced(model, ["L0H0"])


@pytest.mark.parametrize(
    ("heads", "form"), [(UNEVEN, "bundled"), (["L0H0", "L0H1", "L1H2", "L1H3"], "stock")]
)
def test_the_text_side_of_a_multimodal_gemma_is_pruned(heads, form, tmp_path):
    model = tiny_multimodal_gemma()
    edited = sliced(model, heads)
    edited.save(tmp_path / "out")
    assert edited.format == form
    assert_equals_masking(model, heads, manyheads.load(tmp_path / "out", device="cpu"))
