"""On every family that reads text, the parts add up to what the model itself computes."""

import sys

import pytest
import torch

import manyheads
from manyheads.models.discovery import find_layers

from support.tiny import (
    FAMILIES,
    MORE_SETTINGS,
    deep_model,
    tiny_model,
    tiny_multimodal_gemma,
    tiny_multimodal_llama,
    tiny_multimodal_qwen,
    tiny_tokenizer,
)
from support.windowed import Reference, windowed

TEXT = "It was the best of all the days that"


def edited(verb, family, **request):
    return verb(deep_model(family), tokenizer=tiny_tokenizer(family), fit="none", tokens=64, **request).model


MODELS = {
    family: (family, lambda family=family: deep_model(family)) for family in (*FAMILIES, *MORE_SETTINGS)
} | {
    "gemma3": ("llama", tiny_multimodal_gemma),
    "qwen3_5": ("llama", tiny_multimodal_qwen),
    "idefics3": ("llama", tiny_multimodal_llama),
    "opt-350m": ("opt", lambda: tiny_model("opt", do_layer_norm_before=False, word_embed_proj_dim=16)),
    "gpt2-by-layer": ("gpt2", lambda: deep_model("gpt2", scale_attn_by_inverse_layer_idx=True)),
    "bert-pretraining": ("bert", lambda: tiny_model("bert", "ForPreTraining")),
    "pruned": (
        "qwen3",
        lambda: edited(manyheads.prune, "qwen3", remove_heads="L0H1 L1H0 L1H1 L1H2 L1H3 L3H0"),
    ),
    "pruned-t5": ("t5", lambda: edited(manyheads.prune, "t5", remove_heads="dec.L3H1 cross.L3H0 enc.L0H2")),
    "shared": ("gpt_neox", lambda: edited(manyheads.share, "gpt_neox", kv_heads=2)),
}


def own_run(model, tokenizer, explained, monkeypatch):
    """The logits, and the arguments of each call of the family's own eager attention, with no hook of ours."""
    calls = []
    for module in {
        sys.modules[cls.__module__] for layer in find_layers(model) for cls in type(layer.attention).__mro__
    }:
        if stock := getattr(module, "eager_attention_forward", None):

            def spy(*arguments, stock=stock, **keywords):
                calls.append((arguments, keywords))
                return stock(*arguments, **keywords)

            monkeypatch.setattr(module, "eager_attention_forward", spy)
    model.set_attn_implementation("eager")
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation_internal = "eager"
    inputs = {
        "input_ids": torch.tensor([tokenizer("".join(explained.tokens), add_special_tokens=False).input_ids])
    }
    if explained.decoder_tokens:
        written = tokenizer("".join(explained.decoder_tokens), add_special_tokens=False).input_ids
        inputs["decoder_input_ids"] = torch.tensor([written])
    with torch.no_grad():
        output = model(**inputs, output_attentions=True)
    return output, {arguments[0]: (arguments, keywords) for arguments, keywords in calls}


def own_score(call, head, query, key):
    (_, queries, keys, *_), options = call
    kv_head = head * keys.shape[1] // queries.shape[1]
    score = queries[0, head, query] @ keys[0, kv_head, key] * options["scaling"]
    if cap := options.get("softcap"):
        score = (score / cap).tanh() * cap
    if (bias := options.get("position_bias")) is not None:
        score = score + bias[0, head, query, key]
    return score.item()


def total(parts):
    return sum(part.effect for part in parts)


@pytest.mark.parametrize("name", MODELS)
def test_the_parts_add_up_to_the_models_own_logit_and_scores(name, monkeypatch):
    family, make = MODELS[name]
    model, tokenizer = make(), tiny_tokenizer(family)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    layers = [layer for layer in find_layers(model) if layer.head_ids]
    is_masked = not layers[-1].causal and not model.config.is_encoder_decoder
    request = {"text": f"{TEXT}<mask> had"} if is_masked else {"text": TEXT, "token": " she had not"}
    explained = manyheads.explain(model, tokenizer=tokenizer, **request)
    scores = [explained.why(str(layer.heads[-1])) for layer in layers]
    output, calls = own_run(model, tokenizer, explained, monkeypatch)

    for prediction in explained.answer:
        logits = output[0][0, prediction.position]
        own = (logits[prediction.token_id] - logits.mean()).item()
        assert (prediction.logit, total(prediction.parts)) == pytest.approx((own, own), abs=1e-3)
    for layer, score in zip(layers, scores, strict=True):
        own = score.score
        if family == "mpnet":  # it has no attention function to listen in on
            assert score.attention == pytest.approx(
                output.attentions[layer.index][0, -1, -1, score.key].item(), abs=1e-4
            )
        else:
            own = own_score(calls[layer.attention], len(layer.heads) - 1, score.query, score.key)
        assert (score.score, total(score.query_parts), total(score.key_parts)) == pytest.approx(
            [own] * 3, abs=1e-3
        )


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_the_parts_add_up_where_heads_round_or_drop_their_far_past(family):
    model, tokenizer = windowed(tiny_model(family)), tiny_tokenizer(family)
    text = f"{TEXT} she had ever had"
    explained = manyheads.explain(model, text, tokenizer=tokenizer)
    ids = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = Reference(tiny_model(family, backend="eager"), model).logits(ids[0])[-1]
        with manyheads.capture(model, sites="scores") as seen:
            model(ids)
    assert total(explained.parts) == pytest.approx((logits.max() - logits.mean()).item(), abs=1e-3)
    rounded = 0
    for head in seen:
        for key in explained.patterns[head].nonzero()[::4, 0].tolist():
            score = explained.why(head, key=key)
            own = seen[head].scores[0, -1, key].item()
            assert (total(score.query_parts), total(score.key_parts)) == pytest.approx((own, own), abs=1e-3)
            rounded += any(part.node == "rounding" and part.effect for part in score.key_parts)
    assert rounded
