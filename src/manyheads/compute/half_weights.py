"""Compute in float32 while a large model's matrices stay in the half precision that they were saved in.

Widening a number is exact, so doing it to one matrix at a time gives the same results in half the memory.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

HALF_PRECISION = (torch.bfloat16, torch.float16)


class NarrowLinear(nn.Linear):
    """A frozen linear layer. Whoever reads `weight` gets a float32 copy."""

    narrow: nn.Parameter

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.narrow.float()

    def forward(self, inputs: Tensor) -> Tensor:
        return narrow_linear(inputs, self.narrow, self.bias)


def is_narrow(model: nn.Module) -> bool:
    return any(isinstance(module, NarrowLinear) for module in model.modules())


def narrowable_layers(model: Any) -> list[nn.Linear]:
    """The plain linear layers. The unembedding is left out, since it may share the embedding's weights."""
    unembedding = model.get_output_embeddings()
    return [module for module in model.modules() if type(module) is nn.Linear and module is not unembedding]


def widen_all_but_matrices(model: Any) -> None:
    """Make a half-precision model compute in float32."""
    layers = narrowable_layers(model)
    matrices = {layer.weight for layer in layers}
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter not in matrices:
            parameter.data = parameter.data.float()
    for layer in layers:
        matrix = layer.weight
        del layer.weight
        layer.__class__ = NarrowLinear
        layer.narrow = matrix


def narrow_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` for float32 inputs and a half-precision weight. The modes that speed up `linear` see this too."""
    if has_torch_function((inputs,)):
        return handle_torch_function(narrow_linear, (inputs,), inputs, weight, bias)
    return _NarrowProduct.apply(inputs, weight, bias)


class _NarrowProduct(torch.autograd.Function):
    """Autograd by itself would keep every widened matrix for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return nn.functional.linear(inputs, weight.float(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [weight] = ctx.saved_tensors
        return gradient @ weight.float(), None, None
