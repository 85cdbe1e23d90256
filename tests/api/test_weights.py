import pytest
import torch

from manyheads.api.capture import capture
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
