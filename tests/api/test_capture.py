import copy
import sys
import threading

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import flash_attention_mask

from manyheads import ManyheadsError, prune
from manyheads.api.capture import SITES, capture
from manyheads.models.discovery import find_layers
from manyheads.models.hooks.nodes import HEAD_SITES
from manyheads.models.windows import set_keeps
from manyheads.plan import Keep

from support.tiny import FAMILIES, PAD, deep_model, tiny_inputs, tiny_model, tiny_tokenizer

close = torch.testing.assert_close


def edited(model):
    """Uneven groups in the first layer, where L0H3 is then the third head."""
    return prune(model, tokenizer=tiny_tokenizer("llama"), remove_heads="L0H1", fit="none", tokens=64).model


@pytest.mark.parametrize("family", FAMILIES)
def test_captured_tensors_are_the_eager_ones_under_the_default_backend(family, monkeypatch):
    eager, model = tiny_model(family, backend="eager"), tiny_model(family)
    if family == "gemma2" and model.config._attn_implementation == "sdpa":
        pytest.skip("this release of transformers runs Gemma 2 without its soft cap by default")
    inputs, layers, calls = tiny_inputs(model), find_layers(eager), {}
    source = sys.modules[type(layers[0].attention).__module__]
    stock = source.eager_attention_forward

    def spy(module, q, k, v, *arguments, **keywords):
        z, pattern = stock(module, q, k, v, *arguments, **keywords)
        calls[module] = q, k, v, pattern, z.transpose(1, 2)
        return z, pattern

    monkeypatch.setattr(source, "eager_attention_forward", spy)
    with torch.no_grad():
        expected = eager(**inputs).logits
        with capture(model, [str(layer.heads[2]) for layer in layers]) as seen:
            close(model(**inputs).logits, expected, atol=1e-4, rtol=0)
    for layer in layers:
        for site, tensor in zip(SITES, calls[layer.attention], strict=True):
            index = layer.kv_of_head[2] if site in "kv" else 2
            close(getattr(seen[str(layer.heads[2])], site), tensor[:, index], atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["flex_attention", "flash_stand_in"])
def test_the_masks_of_other_backends_are_read(backend):
    """Every layer is hooked, so the backend's own kernel is never called."""
    AttentionInterface.register("flash_stand_in", None)
    AttentionMaskInterface.register("flash_stand_in", flash_attention_mask)
    model = tiny_model("mistral", backend="eager")
    inputs = {name: tensor.flip(1) for name, tensor in tiny_inputs(model).items()}
    expected = model(**inputs, output_attentions=True).attentions[1][:, 3]
    model.config._attn_implementation_internal = backend
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), capture(model, sites="pattern") as seen:
        model(**inputs)
    real = inputs["attention_mask"].bool()
    close(seen["L1H3"].pattern[real], expected[real], atol=1e-5, rtol=0)


def windowed():
    model = tiny_model("llama")
    set_keeps(find_layers(model)[1], [Keep(2), Keep()])
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: tiny_model("gpt2"), {}),
        (lambda: tiny_model("gpt2"), {"use_cache": False}),
        (lambda: tiny_model("llama"), {"cache_implementation": "static"}),
        (lambda: tiny_model("mistral"), {"prefill_chunk_size": 3}),
        (lambda: tiny_model("gemma2"), {"cache_implementation": "static"}),
        (lambda: edited(tiny_model("llama")), {}),
        (windowed, {}),
    ],
)
def test_a_generation_adds_up_to_one_pass_over_its_text(make, options):
    model = make()
    ids = tiny_inputs(model)["input_ids"][:1, :7]
    sites = {"L1H0": HEAD_SITES, "L0H3": HEAD_SITES, "MLP0": ["output"], "L1": ["residual"]}
    with capture(model, sites, HEAD_SITES) as steps:
        text = model.generate(ids, max_new_tokens=5, min_new_tokens=5, do_sample=False, **options)
    with torch.no_grad(), capture(model, sites, HEAD_SITES) as whole:
        model(text[:, :-1])
    for node in whole:
        for site in sites[node]:
            # A step has no score for the keys that it cannot see.
            known = whole[node].pattern > 0 if site == "scores" else ...
            close(getattr(steps[node], site)[known], getattr(whole[node], site)[known], atol=1e-4, rtol=0)


def test_an_encoder_decoders_generation_adds_up_too():
    model, heads = tiny_model("t5"), ["enc.L1H0", "dec.L1H1", "cross.L0H2"]
    ids = tiny_inputs(model)["input_ids"][:1]
    with capture(model, heads) as steps:
        text = model.generate(ids, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    with torch.no_grad(), capture(model, heads) as whole:
        model(ids, decoder_input_ids=text[:, :-1])
    for head in heads:
        for site in SITES:
            close(getattr(steps[head], site), getattr(whole[head], site), atol=1e-4, rtol=0)


def test_gradients_reach_the_captured_tensors_and_the_weights():
    model = tiny_model("llama")
    ids = tiny_inputs(model)["input_ids"][:1]
    weight = model.model.layers[0].self_attn.k_proj.weight
    [expected] = torch.autograd.grad(model(ids, labels=ids).loss, weight)
    with capture(model, "L0H1") as seen:
        loss = model(ids, labels=ids).loss
    loss.backward()
    head = seen["0.1"]
    close(weight.grad, expected, atol=1e-6, rtol=1e-4)
    close(head.pattern.grad, head.z.grad @ head.v.mT)
    close(head.v.grad, head.pattern.mT @ head.z.grad)
    assert head.q.grad.any()


def test_only_the_hooked_layer_leaves_its_backend_and_only_while_it_is_hooked():
    model = tiny_model("llama")
    inputs = tiny_inputs(model)
    first, second = (layer.attention for layer in find_layers(model))
    with torch.no_grad():
        intact = model(**inputs).logits
        with pytest.raises(RuntimeError, match="mine"), capture(model, "L1H0", "pattern") as seen:
            with capture(model, "L1H1"):
                twin = copy.deepcopy(model)
            assert first.config is model.config
            assert model.config._attn_implementation == "sdpa"
            assert torch.equal(model(**inputs).logits, intact)
            raise RuntimeError("mine")
        close(twin(**inputs).logits, intact)
    assert second.config is model.config
    assert not any(module._forward_pre_hooks for module in model.modules())
    pattern = seen["L1H0"].pattern
    assert pattern.untyped_storage().nbytes() == pattern.numel() * 4
    assert not hasattr(seen["L1H0"], "z")
    assert "L1H1" not in seen


def test_another_thread_is_captured():
    model = tiny_model("gpt2")
    options = {"inputs": torch.tensor([[5, 6, 7]]), "max_new_tokens": 2, "pad_token_id": PAD}
    with capture(model, "L1H2") as seen:
        thread = threading.Thread(target=model.generate, kwargs=options)
        thread.start()
        thread.join()
    assert seen["L1H2"].pattern.shape == (1, 4, 4)


@pytest.mark.parametrize("family", ["gpt2", "opt", "gpt_oss", "lfm2"])
def test_the_stream_grows_by_the_outputs_of_heads_and_mlps(family):
    model = deep_model(family).requires_grad_(False)
    with capture(model, sites=["output", "residual"]) as seen:
        hidden = model(**tiny_inputs(model), output_hidden_states=True).hidden_states
    bias = next(layer for layer in find_layers(model) if layer.index == 1).out.bias
    written = sum(seen[name].output for name in ("L1H0", "L1H1", "L1H2", "L1H3", "mlp1"))
    close(seen["L1"].residual, hidden[1])
    close(seen["L1"].residual + written + (0 if bias is None else bias), seen["l2"].residual)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gpt_oss", "modernbert"])
def test_queries_and_keys_before_rope_are_those_of_the_projections(family):
    model, given = tiny_model(family).requires_grad_(False), []
    layer = find_layers(model)[1]
    for name in layer.traits.qk_norms or layer.spec.qkv[:2]:
        layer.attention.get_submodule(name).register_forward_hook(lambda _, __, out: given.append(out))
    with capture(model, "L1H3", ["q_unrotated", "k_unrotated"]) as seen:
        model(**tiny_inputs(model))
    by_head = torch.cat([output.view(2, 9, -1, layer.d_head) for output in given], 2)
    close(seen["L1H3"].q_unrotated, by_head[:, :, 3])
    close(seen["L1H3"].k_unrotated, by_head[:, :, 4 + layer.kv_of_head[3]])


@pytest.mark.parametrize(("family", "head"), [("gemma2", "L1H2"), ("t5", "dec.L1H2")])
def test_the_softmax_of_the_masked_scores_is_the_eager_pattern(family, head):
    model = tiny_model(family, backend="eager").requires_grad_(False)
    inputs = {name: tensor[:1] for name, tensor in tiny_inputs(model).items()}
    pattern = model(**inputs, output_attentions=True)[
        "decoder_attentions" if family == "t5" else "attentions"
    ]
    with capture(model, head, "scores") as seen:
        model(**inputs)
    scores = seen[head].scores
    assert scores.abs().max() < 100
    close(
        scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1), pattern[1][:, 2]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((["L2H0"],), "L0H0 to L1H3"),
        ((["MLP2"],), "MLP0 to MLP1"),
        ((["L0H0"], ["attn"]), "q, k, v, scores, pattern, z"),
        ((["L0H0"], ["z", "residual"]), "name a layer"),
        ((["MLP0"], ["z"]), "name a head"),
    ],
)
def test_an_unknown_head_or_site_is_refused(arguments, cause):
    with pytest.raises(ManyheadsError, match=cause), capture(tiny_model("gpt2"), *arguments):
        pass


def test_reading_before_the_model_has_run_says_so():
    with capture(tiny_model("gpt2"), "L0H0") as seen, pytest.raises(ManyheadsError, match="has not run"):
        _ = seen["L0H0"].z
