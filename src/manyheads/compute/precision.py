"""Matrix products in the precision that a CPU multiplies fastest."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from transformers.activations import NewGELUActivation

from manyheads.compute.half_weights import half_weight_linear

MatmulPrecision = Callable[[], AbstractContextManager[object]]  # such as `BFloat16Matmul`, or `nullcontext`

LINEARS = (nn.functional.linear, half_weight_linear)
FEWEST_PARAMETERS = 30_000_000  # a smaller model is fast enough as it is
_FEWEST_ROWS = 32
_FEWEST_WEIGHTS = 2**16
_MOST_KEPT_WEIGHTS = 2**28
_PRODUCTS = (
    *(nn.functional.linear, nn.functional.scaled_dot_product_attention),
    *(torch.addmm, torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__),
)


def has_native_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def fuse_activations(model: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight passes over the activations; torch has the same function in one."""
    for path, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(path, nn.GELU(approximate="tanh"))


class Float32Matmul(TorchFunctionMode):
    """Within this, a half-precision model multiplies in float32 on a CPU that would be slow at its own dtype.

    One matrix at a time is upcast, so the model takes no more memory.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in _PRODUCTS or not args or not _is_slow(args[0]):
            return func(*args, **(kwargs or {}))
        float_args, float_kwargs = tree_map_only(_is_slow, Tensor.float, (args, kwargs or {}))
        return func(*float_args, **float_kwargs).to(args[0].dtype)


def _is_slow(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_cpu:
        return False
    return value.dtype == torch.float16 or (
        value.dtype == torch.bfloat16 and not has_native_bfloat16(value.device)
    )


class BFloat16Matmul(TorchFunctionMode):
    """Within this, large float32 linear layers multiply in bfloat16.

    Plain autocast ruins some models, whose activations are small signals on large constants. Here the mean row
    and the bias stay in float32, and only what varies between rows is rounded.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rounded = WeakIdKeyDictionary()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not kwargs and len(args) == 3:
            if func in LINEARS and is_large_product(args[0], args[1]):
                return _Product.apply(args[0], args[1].T, lambda: self._round(args[1]).T, args[2])
            if func is torch.addmm and is_large_product(args[1], args[2]):  # GPT-2's Conv1D
                return _Product.apply(args[1], args[2], lambda: self._round(args[2]), args[0])
        return func(*args, **(kwargs or {}))

    def _round(self, weight: Tensor) -> Tensor:
        if weight.dtype == torch.bfloat16:
            return weight
        if weight.requires_grad:
            self._rounded.pop(weight, None)
            return weight.detach().bfloat16()
        version, rounded = self._rounded.get(weight, (None, None))
        if version != weight._version:
            if sum(kept.numel() for _, kept in self._rounded.values()) > _MOST_KEPT_WEIGHTS:
                self._rounded.clear()
            rounded = weight.bfloat16()
            self._rounded[weight] = weight._version, rounded
        return rounded


def is_large_product(inputs: Tensor, weight: Tensor) -> bool:
    large = weight.numel() >= _FEWEST_WEIGHTS and inputs.numel() >= _FEWEST_ROWS * inputs.shape[-1]
    return large and inputs.dtype == torch.float32


def is_thin_product(inputs: Tensor, weight: Tensor) -> bool:
    """So few rows that reading the weights takes most of the time."""
    thin = weight.numel() >= _FEWEST_WEIGHTS and 0 < inputs.numel() < _FEWEST_ROWS * inputs.shape[-1]
    return thin and inputs.dtype == torch.float32


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, matrix: Tensor, rounded: Callable[[], Tensor], bias: Tensor | None
    ) -> Tensor:
        rows = inputs.flatten(0, -2)
        mean = rows.mean(0)
        varying = (rows - mean).bfloat16()
        # Saved for the backward pass, the rounded matrices would add up to another half of the model.
        ctx.rounded = rounded
        ctx.save_for_backward(*((mean, varying) if ctx.needs_input_grad[1] else ()))
        constant = mean @ matrix.float()
        if bias is not None:
            constant += bias
        return (varying @ rounded()).unflatten(0, inputs.shape[:-1]).float().add_(constant)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        for_inputs, for_matrix, _, for_bias = ctx.needs_input_grad
        rounded_gradient = gradient.flatten(0, -2).bfloat16()
        total = gradient.flatten(0, -2).sum(0) if for_matrix or for_bias else None
        return (
            (rounded_gradient @ ctx.rounded().T).unflatten(0, gradient.shape[:-1]).float()
            if for_inputs
            else None,
            (saved[1].T @ rounded_gradient).float().addr_(saved[0], total) if for_matrix else None,
            None,
            total if for_bias else None,
        )
