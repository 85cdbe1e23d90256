"""Exact float32 products through oneDNN, or in slices. As torch sends them to MKL, much of an AMD processor idles."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from manyheads.compute.precision import FEWEST_PARAMETERS, LINEARS, is_large_product, is_thin_product
from manyheads.nn.projection import is_amd

_SLICES = 16


def fast_float32(model: nn.Module) -> AbstractContextManager[Any]:
    """Within this, a model's linear layers multiply through oneDNN wherever that is known to be faster."""
    on_cpu = sum(parameter.numel() for parameter in model.parameters() if parameter.is_cpu)
    faster = on_cpu >= FEWEST_PARAMETERS and is_amd() and torch.backends.mkldnn.is_available()
    return OneDnnMatmul() if faster else nullcontext()


class OneDnnMatmul(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not kwargs and len(args) == 3:
            if func in LINEARS and _suits(*args):
                inputs, weight, bias = args
                return _Linear.apply(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])
            if func is nn.functional.linear and _has_few_rows(*args[:2]):
                return _in_slices(*args)
            if func is torch.addmm and _suits(args[1], args[2], args[0]):  # GPT-2's Conv1D
                return _Linear.apply(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def _suits(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and (bias is None or bias.ndim == 1)
    return plain and inputs.is_cpu and is_large_product(inputs, weight)


def _has_few_rows(inputs: Tensor, weight: Tensor) -> bool:
    plain = (
        type(weight) in (Tensor, nn.Parameter) and weight.is_contiguous() and weight.dtype == torch.float32
    )
    return plain and inputs.is_cpu and len(weight) % _SLICES == 0 and is_thin_product(inputs, weight)


def _in_slices(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For decoding. With the weights on the left MKL does not copy them, and the cores share the slices."""
    columns = inputs.reshape(-1, inputs.shape[-1]).T.expand(_SLICES, -1, -1)
    products = torch.bmm(weight.unflatten(0, (_SLICES, -1)), columns).flatten(0, 1)
    outputs = products.T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight.float(), bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _linear(inputs, weight, None if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            _linear(gradient, weight.T) if for_inputs else None,
            _linear(gradient.T, inputs.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
