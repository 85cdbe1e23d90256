import pytest
import torch

from manyheads.api.capture import capture
from manyheads.api.load import load
from manyheads.api.weights import weights
from manyheads.models.discovery import find_layers

from support.tiny import tiny_inputs, tiny_model

close = torch.testing.assert_close


@pytest.mark.parametrize("family", ["gpt2", "gpt_bigcode", "gpt_neox", "qwen2", "phi3", "bert", "t5"])
def test_the_weights_give_what_the_model_computes(family):
    model, given = tiny_model(family).requires_grad_(False), {}
    layer = find_layers(model)[1]
    projection = layer.attention.get_submodule(layer.spec.qkv[0])
    projection.register_forward_hook(lambda _, inputs, __: given.update(x=inputs[0]))
    layer.out.register_forward_hook(lambda _, __, output: given.update(output=output))
    with capture(model) as seen:
        model(**tiny_inputs(model))
    heads = [(weights(model)[str(head)], seen[str(head)]) for head in layer.heads]
    for head, captured in heads:
        close(given["x"] @ head.W_V + head.b_V, captured.v)
        # RoPE leaves the first position as it is.
        close((given["x"] @ head.W_Q + head.b_Q)[:, 0], captured.q[:, 0])
        close((given["x"] @ head.W_K + head.b_K)[:, 0], captured.k[:, 0])
    bias = 0 if layer.out.bias is None else layer.out.bias
    close(sum(captured.z @ head.W_O for head, captured in heads) + bias, given["output"])


def test_a_factored_map_acts_as_the_full_one():
    model = tiny_model("llama")
    first, second = weights(model)["L0H1"], weights(model)["1.2"]
    composed, full = first.OV @ second.QK.T, first.W_V @ first.W_O @ second.W_K @ second.W_Q.T
    x = torch.randn(3, 32)
    close(composed.full(), full)
    close(x @ composed, x @ full)
    close(composed @ x.T, full @ x.T)
    close(composed.singular_values(), torch.linalg.svdvals(full)[:8])
    close(composed.eigenvalues().sum().real, full.trace())
    assert composed.norm() == pytest.approx(full.norm().item(), rel=1e-4)
    first.W_O.zero_()
    assert weights(model)["L0H1"].W_O.any()
    assert len(weights(model)) == 8


def test_factored_maps_have_singular_vectors_and_differences():
    by_head = weights(tiny_model("llama"))
    difference = by_head["L0H1"].OV - by_head["L1H2"].OV
    full = by_head["L0H1"].OV.full() - by_head["L1H2"].OV.full()
    U, S, Vh = difference.svd()
    close(difference.full(), full)
    close(U * S @ Vh, full)
    close(S, torch.linalg.svdvals(full)[:16])
    close(U.T @ U, torch.eye(16))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen3", "gemma3_text", "olmo2", "gpt_oss"])
def test_folded_weights_give_the_scores_from_the_stream_itself(family):
    model = tiny_model(family).requires_grad_(False)
    with capture(model, ["L1", "L1H3"], ["scores", "v"]) as seen:
        model(tiny_inputs(model)["input_ids"][:1])
    head, stream = weights(model, folded=True)["L1H3"], seen["L1"].residual[0]
    if family != "olmo2":  # which has no norm before its attention
        size = stream.std(-1, correction=0) if family.startswith("gpt") and family != "gpt_oss" else None
        stream = stream / (stream.square().mean(-1).sqrt() if size is None else size)[:, None]
    close(stream @ head.W_V + head.b_V, seen["L1H3"].v[0], atol=1e-3, rtol=1e-3)
    if head.b_Q.any():
        with capture(model, "L1H3", "q_unrotated") as before_rope:
            model(tiny_inputs(model)["input_ids"][:1])
        close(stream @ head.W_Q + head.b_Q, before_rope["L1H3"].q_unrotated[0], atol=1e-3, rtol=1e-3)
        return
    scores = torch.tensor([[stream[q] @ head.qk(q - k) @ stream[k] for k in range(9)] for q in range(9)])
    # What is left is the scaling, and QK-norm's divisor for each query and each key: a ratio of rank one.
    ratio = torch.linalg.svdvals(seen["L1H3"].scores[0] / scores)
    assert ratio[1] < 1e-2 * ratio[0]


@pytest.mark.hub
def test_folded_weights_give_a_real_models_scores_at_any_offset():
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="fp32").requires_grad_(False)
    with capture(model, ["L12", "L12H4"], "scores") as seen:
        model(torch.tensor([[1, 504, 2365, 6354, 16438, 335]], device=model.device))
    stream = torch.nn.functional.rms_norm(seen["L12"].residual[0], [576], eps=model.config.rms_norm_eps)
    head = weights(model, folded=True)["L12H4"]
    scores = torch.stack([stream[5] @ head.qk(offset=5 - key) @ stream[key] / 8 for key in range(6)])
    close(scores, seen["L12H4"].scores[0, 5], atol=1e-3, rtol=0)
