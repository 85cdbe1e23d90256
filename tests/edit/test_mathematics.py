import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from manyheads.compute import precision
from manyheads.compute.precision import BFloat16Matmul
from manyheads.edit.fit.optimizer import RelativeAdam
from manyheads.edit.fit.ridge import Regression, correction
from manyheads.edit.fit.whitening import Whitener, _inverse_root
from manyheads.edit.pruning.surgeon import Surgeon

HEADS, D_HEAD = 4, 3


def layer(seed):
    torch.manual_seed(seed)
    z = torch.randn(400, HEADS * D_HEAD).double() @ (torch.eye(12) + 0.1 * torch.randn(12, 12)).double() + 1
    return z, torch.randn(HEADS * D_HEAD, 5).double()


def surgeon_of(z, W, **options):
    rows = functional.pad(z, (0, 1), value=1)
    return Surgeon(rows.T @ rows / len(z), W @ W.T, D_HEAD, **options)


@given(st.integers(0, 99), st.permutations(range(HEADS)), st.booleans())
def test_the_costs_add_up_to_the_error_of_a_least_squares_refit(seed, order, bias):
    z, W = layer(seed)
    surgeon, total = surgeon_of(z, W, bias=bias, repaired=True), 0
    for head in order[:3]:
        total += surgeon.cost([head])
        surgeon.remove([head])
    kept = functional.pad(z.unflatten(1, (HEADS, D_HEAD))[:, order[3]], (0, bias), value=1)
    error = z @ W - kept @ torch.linalg.lstsq(kept, z @ W).solution
    assert total == pytest.approx(error.square().sum(1).mean().item() / 2, rel=0.05)  # the rest is damping


def test_a_head_that_another_can_stand_in_for_is_cheap_until_that_one_goes():
    z, W = layer(0)
    z[:, :3] = z[:, 3:6] @ torch.linalg.qr(torch.randn(3, 3).double()).Q
    surgeon = surgeon_of(z, W, bias=True, repaired=True)
    cheap = surgeon.cost([0])
    surgeon.remove([1])
    assert cheap < 0.1 * surgeon.cost([0])
    sliced = surgeon_of(z, W, bias=True, repaired=False).cost([0])
    assert sliced == pytest.approx((z[:, :3] @ W[:3]).square().sum(1).mean().item() / 2)


def test_ridge_finds_a_true_map_and_leaves_one_that_does_not_carry_over():
    z, W = layer(0)
    fitting, same, opposite = Regression(), Regression(), Regression()
    fitting.add(z[:300], z[:300] @ W)
    same.add(z[300:], z[300:] @ W)
    opposite.add(z[300:], -z[300:] @ W)
    torch.testing.assert_close(correction(fitting, same), W.float(), atol=0.01, rtol=0)
    assert not correction(fitting, opposite).any()


def test_rough_products_keep_a_small_signal_on_a_large_constant():
    torch.manual_seed(0)
    inputs, linear = (1000 + torch.randn(2, 64, 256)).requires_grad_(), torch.nn.Linear(256, 256)
    exact = linear(inputs)
    with BFloat16Matmul():
        rough = linear(inputs)
    assert 1e-4 < (rough - exact).abs().max() < 0.02
    seed = torch.randn_like(exact)
    for wanted, found in zip(
        *(torch.autograd.grad(each, [inputs, linear.weight], seed) for each in (exact, rough)), strict=True
    ):
        assert (wanted - found).norm() < 0.01 * wanted.norm()


def test_a_backward_pass_does_not_hold_a_rounded_copy_of_every_matrix(monkeypatch):
    monkeypatch.setattr(precision, "_MOST_KEPT_WEIGHTS", 0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6))).requires_grad_(False)
    inputs = torch.randn(64, 256, requires_grad=True)

    def rounded_copies():
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return sum(each.dtype == torch.bfloat16 and each.shape == (256, 256) for each in tensors)

    saved, before = [], rounded_copies()
    with BFloat16Matmul(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        outputs = layers(inputs)
        assert outputs.requires_grad
        assert rounded_copies() - before == 1
    assert not saved


@pytest.mark.parametrize("inputs_first", [False, True])
def test_whitened_steps_equal_plain_adam_on_whitened_inputs(inputs_first):
    torch.manual_seed(0)
    scales = torch.tensor([100.0, 30.0, *[1.0] * 14])
    inputs = (torch.randn(512, 16) * scales) @ torch.linalg.qr(torch.randn(16, 16)).Q
    start, wanted = torch.randn(16, 5), torch.randn(512, 5)
    root = _inverse_root(inputs.T @ inputs)
    assert torch.linalg.cond(inputs @ root) < 2

    weight = torch.nn.Parameter((start if inputs_first else start.T).contiguous().clone())
    change = torch.nn.Parameter(torch.zeros(16, 5))
    whitened = RelativeAdam(
        [weight], 0.01, 10, whiteners={weight: Whitener(root, inputs_first)}, whitened_gain=2
    )
    # A rate is relative to its tensor's size, and that of zeros counts as 0.01.
    plain = RelativeAdam([change], 2 * start.square().mean().sqrt().item(), 10)
    for _ in range(10):
        (inputs @ (weight if inputs_first else weight.T) - wanted).square().mean().backward()
        (inputs @ start + inputs @ root @ change - wanted).square().mean().backward()
        whitened.advance()
        plain.advance()
    moved = (weight if inputs_first else weight.T) - start
    assert moved.norm() > 0.1
    torch.testing.assert_close(moved, root @ change, atol=1e-3, rtol=0)
