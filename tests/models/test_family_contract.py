"""What every family in the table must do, under both backends."""

from dataclasses import replace

import pytest
import torch

import manyheads
from manyheads.models.discovery import _discovered_layers, find_layers
from manyheads.models.families import FAMILIES as TABLE
from manyheads.models.hooks.sites import recording
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import read_weights, require_weights, write_weights

from support.tiny import ENCODER_DECODERS, FAMILIES, tiny_inputs, tiny_model, tiny_tokenizer

# transformers refuses SDPA for Gemma 2's soft cap.
CASES = [
    (family, backend)
    for family in FAMILIES
    for backend in ("eager", "sdpa")
    if (family, backend) != ("gemma2", "sdpa")
]


@pytest.fixture(params=CASES, ids="-".join)
def case(request):
    family, backend = request.param
    model = tiny_model(family, backend=backend)
    with torch.no_grad():
        yield family, model, find_layers(model), tiny_inputs(model)


def head_outputs(model, layers, inputs):
    with recording(layers, "z") as outputs:
        model(**inputs)
    return outputs


def test_every_row_of_the_table_is_tested():
    assert set(TABLE) - {"gemma3"} == set(FAMILIES)


def test_layers_match_what_a_forward_pass_shows(case):
    family, model, layers, _ = case

    def facts(found):
        return [
            (each.name, each.attention, each.out, each.heads, each.kv_of_head, each.d_head, each.causal)
            for each in found
        ]

    assert facts(layers) == facts(_discovered_layers(model))
    two_sided = ["enc.L0", "enc.L1", "dec.L0", "cross.L0", "dec.L1", "cross.L1"]
    assert [layer.name for layer in layers] == (two_sided if family in ENCODER_DECODERS else ["L0", "L1"])


def test_patterns_equal_the_models_own_eager_ones(case):
    family, model, layers, inputs = case
    own = tiny_model(family, backend="eager")(**inputs, output_attentions=True)
    fields = {
        "": "attentions",
        "enc": "encoder_attentions",
        "dec": "decoder_attentions",
        "cross": "cross_attentions",
    }
    with recording(layers, "pattern") as seen:
        logits = model(**inputs).logits
    torch.testing.assert_close(logits, own.logits, atol=1e-5, rtol=1e-4)
    for layer in layers:
        torch.testing.assert_close(seen[layer], own[fields[layer.stack]][layer.index], atol=1e-5, rtol=0)
        assert seen[layer].triu(1).any() != layer.causal


def test_masking_equals_zeroing_the_heads_output_weights(case):
    family, model, layers, inputs = case
    intact = model(**inputs).logits
    with manyheads.mask(model, [str(layer.heads[1]) for layer in layers]):
        masked = model(**inputs).logits
    assert torch.equal(model(**inputs).logits, intact)
    for layer in layers:
        rows = layer.out.weight if family == "gpt2" else layer.out.weight.T
        rows[layer.d_head : 2 * layer.d_head] = 0
    torch.testing.assert_close(masked, model(**inputs).logits, atol=1e-6, rtol=1e-5)
    assert not torch.allclose(masked, intact, atol=1e-3)


def test_masking_leaves_the_layers_other_heads_identical(case):
    _, model, layers, inputs = case
    before = head_outputs(model, layers, inputs)[layers[0]]
    with manyheads.mask(model, [str(layers[0].heads[2])]):
        after = head_outputs(model, layers, inputs)[layers[0]]
    assert torch.equal(after[:, :, [0, 1, 3]], before[:, :, [0, 1, 3]])
    assert not after[:, :, 2].any()


def test_weight_views_give_the_models_values_scores_and_output(case):
    family, model, layers, inputs = case
    layer = layers[0]
    weights, flow = read_weights(layer), {}
    reader = layer.attention.get_submodule(layer.spec.qkv[0])
    reader.register_forward_pre_hook(lambda _, given: flow.update(x=given[0]))
    layer.out.register_forward_hook(lambda _, given, output: flow.update(z=given[0], output=output))
    with recording([layer], "q") as q, recording([layer], "k") as k, recording([layer], "pattern") as pattern:
        model(**inputs)

    def project(W, b):
        return torch.einsum("btm,hmd->bhtd", flow["x"], W) + (0 if b is None else b[:, None])

    query, key = project(weights.W_Q, weights.b_Q), project(weights.W_K, weights.b_K)
    if hasattr(layer.attention, "q_norm"):
        query, key = layer.attention.q_norm(query), layer.attention.k_norm(key)
    query = query * (layer.attention.scaling if family == "opt" else 1)
    # RoPE leaves position 0 as it is.
    torch.testing.assert_close(query[:, :, 0], q[layer][:, 0])
    torch.testing.assert_close(key[:, list(weights.kv_of_head), 0], k[layer][:, 0])
    value = project(weights.W_V, weights.b_V)[:, list(weights.kv_of_head)]
    written = torch.einsum("bhqk,bhkd,hdm->bqm", pattern[layer], value, weights.W_O)
    torch.testing.assert_close(written + (0 if weights.b_O is None else weights.b_O), flow["output"])


def test_weights_written_back_change_nothing_and_others_take_effect(case):
    _, model, layers, inputs = case
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for layer in layers:
        write_weights(layer, read_weights(layer))
    assert all(torch.equal(tensor, stored[name]) for name, tensor in model.state_dict().items())

    before, weights = head_outputs(model, layers, inputs)[layers[0]], read_weights(layers[0])
    write_weights(
        layers[0], replace(weights, W_V=2 * weights.W_V, b_V=None if weights.b_V is None else 2 * weights.b_V)
    )
    torch.testing.assert_close(head_outputs(model, layers, inputs)[layers[0]], 2 * before)


def test_every_trait_names_something_that_the_attention_has(case):
    family, model, layers, _ = case
    require_weights(HookedModel(model, None, family), "this test")
    for layer in layers:
        traits = layer.traits
        assert isinstance(layer.declared(traits.dropout) or 0.0, float)
        for path in (traits.scaling, traits.softcap, traits.window, traits.rotary_if, traits.output_dropout):
            layer.declared(path)


@pytest.mark.parametrize("member", [torch.nn.Parameter(torch.ones(4)), torch.nn.LayerNorm(8)])
def test_a_member_that_the_row_does_not_declare_is_refused_by_what_reads_weights(member):
    model = tiny_model("llama")
    find_layers(model)[1].attention.extra = member
    with pytest.raises(manyheads.ManyheadsError, match="L1 holds extra"):
        manyheads.circuits(model, tokenizer=tiny_tokenizer("llama"))
    assert len(manyheads.rank(model, tokenizer=tiny_tokenizer("llama"), tokens=64).heads) == 8
