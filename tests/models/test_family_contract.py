"""What every family in the table must do. The models have four layers, and the inputs outrun every window."""

import copy
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch.testing import assert_close

import manyheads
from manyheads.edit.working_copy import working_copy
from manyheads.loading.checkpoint import LoadOptions
from manyheads.models.discovery import _discovered_layers, find_layers
from manyheads.models.families import FAMILIES as TABLE
from manyheads.models.generation import read
from manyheads.models.hooks.attention_call import catching
from manyheads.models.hooks.sites import recording
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import output_norm, query_key_norms
from manyheads.models.weights.rotary import rotated
from manyheads.models.weights.views import read_weights, write_weights
from manyheads.models.windows import set_keeps
from manyheads.plan import FIRST_TOKENS, Keep
from manyheads.runtimes.transformers.saving import save_checkpoint

from support.tiny import (
    ENCODER_DECODERS,
    ENCODERS,
    FAMILIES,
    MORE_ENCODERS,
    MORE_SETTINGS,
    deep_model,
    prose,
    tiny_inputs,
    tiny_model,
    tiny_multimodal_gemma,
    tiny_multimodal_llama,
    tiny_multimodal_qwen,
    tiny_tokenizer,
)
from support.tiny_media import MEDIA_FAMILIES

ALL = [*FAMILIES, *MORE_SETTINGS]
DECODERS = [family for family in ALL if family not in (*ENCODERS, *MORE_ENCODERS, *ENCODER_DECODERS)]
MULTIMODAL = {
    "gemma3": tiny_multimodal_gemma,
    "qwen3_5": tiny_multimodal_qwen,
    "idefics3": tiny_multimodal_llama,
}
INSEPARABLE = ["olmo2", "olmo3"]
LENGTH = 16
close = partial(assert_close, atol=2e-4, rtol=1e-3)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@cache
def model_of(family, backend=None):
    """Shared between tests, so none may change it. Gemma 2's soft cap exists only in eager attention."""
    return deep_model(family, backend="eager" if family == "gemma2" else backend)


def inputs_for(model):
    return tiny_inputs(model, LENGTH)


def real_logits(model):
    inputs = inputs_for(model)
    logits = model(**inputs).logits
    return logits if model.config.is_encoder_decoder else logits[inputs["attention_mask"].bool()]


def assert_decodes_as_it_reads(model):
    ids = inputs_for(model)["input_ids"][:1]
    reading = read(HookedModel(model, None, "the model"), ids[:, :9])
    stepped = [reading.feed(ids[:, [position]]) for position in range(9, LENGTH)]
    close(torch.cat(stepped, 1), model(ids).logits[:, 9:])


def assert_reloads(model, folder):
    save_checkpoint(model, None, {}, folder, overwrite=False, sources=[])
    reloaded = manyheads.load(folder, device="cpu")
    reloaded.set_attn_implementation(model.config._attn_implementation)
    close(real_logits(reloaded), real_logits(model))


def test_every_row_of_the_table_is_tested():
    assert set(TABLE) == {*ALL, *MULTIMODAL, *MEDIA_FAMILIES} - {"idefics3"}


@pytest.mark.parametrize("family", [family for family in ALL if TABLE[family].traits.uses_interface])
def test_the_row_agrees_with_what_a_forward_pass_shows(family):
    def facts(layers):
        names = "name", "attention", "out", "heads", "kv_of_head", "d_head", "causal"
        return [[getattr(layer, name) for name in names] for layer in layers]

    assert facts(find_layers(model_of(family))) == facts(_discovered_layers(model_of(family)))


@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize("family", ALL)
def test_observed_equals_eager(family, backend):
    model = model_of(family, backend)
    layers, inputs = find_layers(model), inputs_for(model)
    own = model_of(family, "eager")(**inputs, output_attentions=True)
    with recording(layers, "pattern") as seen:
        close(model(**inputs).logits, own.logits)
    fields = {"": "", "enc": "encoder_", "dec": "decoder_", "cross": "cross_"}
    for stack in {layer.stack for layer in layers}:
        patterns = [seen[layer] for layer in layers if layer.stack == stack]
        assert_close(patterns, list(own[f"{fields[stack]}attentions"]), atol=2e-5, rtol=0)
    assert all(seen[layer].triu(1).any() != layer.causal for layer in layers)


@pytest.mark.parametrize("family", ALL)
def test_masked_equals_zeroed_output_weights(family):
    model = copy.deepcopy(model_of(family))
    layers, intact = find_layers(model), real_logits(model)
    with manyheads.mask(model, [str(layer.heads[1]) for layer in layers]):
        masked = real_logits(model)
    assert torch.equal(real_logits(model), intact)
    for layer in layers:
        rows = layer.out.weight if family == "gpt2" else layer.out.weight.T
        rows[layer.d_head : 2 * layer.d_head] = 0
    assert_close(masked, real_logits(model))
    assert not torch.allclose(masked, intact, atol=1e-3)


@pytest.mark.parametrize("family", ALL)
def test_weight_views_give_the_models_queries_keys_and_output(family):
    model = model_of(family)
    hooked = HookedModel(model, None, family)
    for layer in hooked.layers[:2]:
        with (
            catching(layer) as call,
            recording([layer], "q") as q,
            recording([layer], "k") as k,
            recording([layer], "pattern") as pattern,
        ):
            model(**inputs_for(model))
        weights, shared, position = read_weights(layer), list(layer.kv_of_head), 3

        def project(W, b, x=call.inputs):
            return torch.einsum("btm,hmd->htd", x[:1], W) + (0 if b is None else b[:, None])

        projected = project(weights.W_Q, weights.b_Q), project(weights.W_K, weights.b_K)
        query, key = (
            rotated(hooked, layer, norm.scaled(rows), position)[:, position]
            for norm, rows in zip(query_key_norms(layer), projected, strict=True)
        )
        # The views leave out a norm's divisor, and OPT's scaling, so they give directions.
        for ours, own in ((query, q[layer]), (key[shared], k[layer])):
            close(torch.cosine_similarity(ours, own[0, position], -1), torch.ones(4))
        z = pattern[layer][0] @ project(weights.W_V, weights.b_V)[shared]
        if weights.W_gate is not None:
            z = z * project(weights.W_gate, weights.b_gate).sigmoid()
        close((z @ weights.W_O).sum(0) + (0 if weights.b_O is None else weights.b_O), call.output[0])


@pytest.mark.parametrize("family", [family for family in DECODERS if TABLE[family].specs[0].mlp_norm])
def test_the_stream_after_attention_is_the_stream_before_it_and_the_heads_output(family):
    model = model_of(family)
    layer, after = find_layers(model)[0], []
    mlp_norm = layer.block.get_submodule(layer.spec.mlp_norm)
    with catching(layer) as call, mlp_norm.register_forward_pre_hook(lambda _, given: after.append(given[0])):
        model(**inputs_for(model))
    norm = output_norm(layer)
    added = norm.passed(call.output) / (norm.divisor(call.output) if norm.module else 1)
    close(
        call.stream * layer.residual_scale + (0 if family == "gpt_neox" else added), after[0].view_as(added)
    )


@pytest.mark.parametrize("family", ALL)
def test_weights_written_back_change_nothing_and_others_take_effect(family):
    model = copy.deepcopy(model_of(family))
    layers = find_layers(model)
    for layer in layers:
        write_weights(layer, read_weights(layer))
    assert_close(model.state_dict(), model_of(family).state_dict(), atol=0, rtol=0)

    with recording(layers[:1], "z") as z:
        model(**inputs_for(model))
        before, weights = z[layers[0]], read_weights(layers[0])
        doubled = replace(weights, W_V=2 * weights.W_V, b_V=None if weights.b_V is None else 2 * weights.b_V)
        write_weights(layers[0], doubled)
        model(**inputs_for(model))
    assert_close(z[layers[0]], 2 * before)


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize("family", [family for family in ALL if family not in INSEPARABLE])
def test_pruned_equals_masked_and_reloaded_equals_saved(family, uniform, tmp_path):
    model = model_of(family)
    layers = find_layers(model)
    # Unevenly, and with three layers or more the first loses every head.
    lost = [[1, 3]] * len(layers) if uniform else [[0, 1, 2, 3], *[[0, 1, 3], [2]] * 6][len(layers) < 3 :]
    heads = [
        str(layer.heads[index]) for layer, indices in zip(layers, lost, strict=False) for index in indices
    ]
    edited = manyheads.prune(model, remove_heads=heads, fit="none")
    assert edited.format == (
        "stock" if uniform and (TABLE[family].free_head_count or family == "t5") else "bundled"
    )
    with manyheads.mask(model, heads):
        close(real_logits(edited.model), real_logits(model))
    assert_reloads(edited.model, tmp_path / "out")
    if family in DECODERS:
        assert_decodes_as_it_reads(edited.model)


@pytest.mark.parametrize("family", DECODERS)
def test_windowed_equals_masked_and_reloaded_equals_saved(family, tmp_path):
    with working_copy(
        model_of(family), None, LoadOptions(), "window", inplace=False, needs_text=False
    ) as working:
        for layer in working.hooked.layers:
            set_keeps(layer, [Keep(3)] + [Keep()] * (layer.kv_heads - 1))
        windowed, _ = working.finish({})

    def add_window(layer, _, arguments, keywords):
        query, key = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
        hidden = (
            (torch.tensor(layer.kv_of_head) == 0)[:, None, None] & (query - key >= 3) & (key >= FIRST_TOKENS)
        )
        return arguments, keywords | {
            "attention_mask": torch.where(hidden, -1e30, keywords["attention_mask"])
        }

    masked = copy.deepcopy(model_of(family, "eager"))
    for layer in find_layers(masked):
        layer.attention.register_forward_pre_hook(partial(add_window, layer), with_kwargs=True)
    close(real_logits(windowed), real_logits(masked))
    assert not torch.allclose(real_logits(windowed), real_logits(model_of(family)), atol=1e-3)
    assert_reloads(windowed, tmp_path / "out")
    assert_decodes_as_it_reads(windowed)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint_is_pruned_and_the_rest_is_unchanged(family, tmp_path):
    model = MULTIMODAL[family]()
    edited = manyheads.prune(model, remove_heads="L1H0", fit="none", tokenizer=tiny_tokenizer(), context=16)
    assert edited.after.perplexity > 1
    with manyheads.mask(model, ["L1H0"]):
        close(real_logits(edited.model), real_logits(model))
    edited.save(tmp_path / "out")
    saved = manyheads.load(tmp_path / "out").state_dict()
    changed = [name for name, tensor in model.state_dict().items() if not torch.equal(saved[name], tensor)]
    assert changed
    assert all("_model.layers.1.self_attn" in name for name in changed)


def test_gemma_4_whose_layers_share_keys_and_values_is_observed_and_ranked():
    settings = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 5, "head_dim": 8}
    settings |= {"layer_types": 2 * ["sliding_attention", "full_attention"], "num_key_value_heads": 2}
    settings |= {"global_head_dim": 16, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
    model = tiny_model("gemma4_text", backend="eager", **settings)
    layers, inputs = find_layers(model), inputs_for(model)
    with recording(layers, "pattern") as seen:
        model(**inputs)
    close([seen[layer] for layer in layers], list(model(**inputs, output_attentions=True).attentions))
    ranking = manyheads.rank(model, tokenizer=tiny_tokenizer("llama"), tokens=64)
    assert len(ranking.heads) == 16


@pytest.mark.parametrize("family", INSEPARABLE)
def test_an_edit_that_a_norm_across_heads_makes_inexact_is_refused(family):
    for edit in (partial(manyheads.prune, keep=4), partial(manyheads.share, kv_heads=1)):
        with pytest.raises(manyheads.ManyheadsError, match="across all heads"):
            edit(model_of(family), tokenizer=tiny_tokenizer(family))


def test_bart_with_heads_of_two_widths_is_analysed_and_edited(tmp_path):
    model = tiny_model("bart", decoder_attention_heads=2)
    text = {"tokenizer": tiny_tokenizer("bart"), "data": prose(), "tokens": 64, "context": 16}
    assert len(manyheads.inspect(model, **text).heads) == len(manyheads.circuits(model, **text).heads) == 16
    heads = ["enc.L0H3", "dec.L1H0", "cross.L0H1"]
    edited = manyheads.prune(model, remove_heads=heads, fit="none")
    with manyheads.mask(model, heads):
        close(real_logits(edited.model), real_logits(model))
    assert_reloads(edited.model, tmp_path / "out")


@pytest.mark.parametrize("family", ["granite", "gpt_oss", "qwen3_5_text", "lfm2", "modernbert", "mpnet"])
def test_fitting_repairs_a_pruned_model_with_an_unusual_trait(family):
    text = {"tokenizer": tiny_tokenizer(family), "data": prose(), "tokens": 512, "context": 32}
    prune = partial(manyheads.prune, tiny_model(family), remove_heads="L1H1 L1H2", **text)
    assert prune(fit="quick").after.divergence < prune(fit="none").after.divergence


@pytest.mark.parametrize("family", ["granite", "mixtral", "olmo2", "lfm2"])
def test_a_traced_effect_is_that_of_patching_the_head(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    row = {"prompt": "It was in the", "corrupt": "It was of the", "answer": " a", "wrong": " the"}
    answer, wrong = (tokenizer(row[name]).input_ids[-1] for name in ("answer", "wrong"))

    def difference(name):
        logits = model(**tokenizer(row[name], return_tensors="pt")).logits[0, -1]
        return (logits[answer] - logits[wrong]).item()

    with manyheads.capture(model, ["L1H2"], sites=["z"]) as seen:
        difference("corrupt")
    with manyheads.patch(model, {"L1H2": seen["L1H2"].z}):
        patched = difference("prompt")
    traced = {head.id: head for head in manyheads.trace(model, tokenizer=tokenizer, prompts=[row]).heads}
    assert traced["L1H2"].patch_effect == pytest.approx(difference("prompt") - patched, abs=1e-4)


@pytest.mark.parametrize("member", [torch.nn.Parameter(torch.ones(4)), torch.nn.LayerNorm(8)])
def test_a_member_that_the_row_does_not_declare_is_refused_by_what_reads_weights(member):
    model = tiny_model("llama")
    find_layers(model)[1].attention.extra = member
    with pytest.raises(manyheads.ManyheadsError, match="L1 holds extra"):
        manyheads.circuits(model, tokenizer=tiny_tokenizer("llama"))
    assert len(manyheads.rank(model, tokenizer=tiny_tokenizer("llama"), tokens=64).heads) == 8


@pytest.mark.parametrize("family", ["mixtral", "lfm2"])
def test_analyses_that_know_no_experts_and_no_other_kinds_of_block_refuse_them(family):
    model, tokenizer = model_of(family), tiny_tokenizer(family)
    with pytest.raises(manyheads.ManyheadsError, match="lrp has no rule"):
        manyheads.rank(model, tokenizer=tokenizer, method="lrp", tokens=32)
    row = {"prompt": "It was in the", "corrupt": "It was of the", "answer": " a", "wrong": " the"}
    with pytest.raises(manyheads.ManyheadsError, match="attention and an MLP"):
        manyheads.trace(model, tokenizer=tokenizer, prompts=[row], edges=True)
