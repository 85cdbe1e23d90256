import pytest
import torch

from manyheads.nn import projection
from manyheads.nn.projection import project


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(projection, "is_amd", lambda: True)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("tokens", "outputs"), [(1, 1024), (1, 1025), (3, 1024)])
def test_outputs_and_gradients_are_the_layers_own(tokens, outputs, bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, outputs, bias)
    x = torch.randn(1, tokens, 1024, requires_grad=True)
    results = []
    for output in (project(layer, x), layer(x)):
        results.append((output, torch.autograd.grad(output.square().sum(), (x, *layer.parameters()))))
    torch.testing.assert_close(*results)


def test_hooks_still_apply():
    layer = torch.nn.Linear(1024, 1024)
    layer.register_forward_hook(lambda _, __, output: 0 * output + 2)
    assert project(layer, torch.randn(1, 1, 1024)).eq(2).all()


def test_autocast_decides_the_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        assert project(torch.nn.Linear(1024, 1024), torch.randn(1, 1, 1024)).dtype == torch.bfloat16
