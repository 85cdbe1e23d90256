import pytest
import torch
from transformers.pytorch_utils import Conv1D

import manyheads
from manyheads.compute import onednn
from manyheads.compute.onednn import OneDnnMatmul

from support.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("shape", [(40, 256), (2, 33, 256), (2, 3, 11, 256)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Linear(256, 300),
        lambda: torch.nn.Linear(256, 300, bias=False),
        lambda: Conv1D(300, 256),
    ],
    ids=["linear", "without-bias", "conv1d"],
)
def test_outputs_and_gradients_are_those_of_torch(make, shape):
    torch.manual_seed(0)
    layer = make()
    inputs = torch.randn(*shape[:-1], 512)[..., ::2].requires_grad_()
    wanted = layer(inputs).mul_(2)
    with OneDnnMatmul(), torch.profiler.profile() as profile:
        found = layer(inputs).mul_(2)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    seed = torch.randn(300).expand_as(wanted)
    leaves = [inputs, *layer.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, seed),
        torch.autograd.grad(wanted, leaves, seed),
        atol=1e-3,
        rtol=1e-4,
    )


@pytest.mark.parametrize("shape", [(256,), (3, 1, 256), (2, 15, 256)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_few_rows_are_multiplied_in_slices_to_the_same_result(shape, bias):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 320, bias=bias), torch.randn(shape, requires_grad=True)
    with OneDnnMatmul(), torch.profiler.profile() as profile:
        found = layer(inputs)
    assert "aten::bmm" in {event.name for event in profile.events()}
    torch.testing.assert_close(found, layer(inputs))
    leaves = [inputs, *layer.parameters()]
    gradients = (torch.autograd.grad(each.square().sum(), leaves) for each in (found, layer(inputs)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_verbs_give_the_same_results_through_it(family, monkeypatch):
    def run():
        model, given = tiny_model(family), {"tokenizer": tiny_tokenizer(family), "tokens": 256}
        scores = [
            row["importance"] for row in manyheads.rank(model, method="michel", **given).to_dict()["heads"]
        ]
        pruned = manyheads.prune(model, remove=0.25, fit="quick", **given).model
        return torch.tensor(scores), pruned(torch.arange(3, 19)[None]).logits

    wanted = run()
    monkeypatch.setattr(onednn, "is_amd", lambda: True)
    monkeypatch.setattr(onednn, "FEWEST_PARAMETERS", 0)
    monkeypatch.setattr(onednn, "is_large_product", lambda inputs, weight: inputs.numel() > 0)
    torch.testing.assert_close(run(), wanted, atol=1e-3, rtol=1e-3)
