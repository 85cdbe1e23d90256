"""Layer-wise relevance propagation as a changed backward pass: relevance is then an activation times its gradient.

The rules are those of Achtibat et al. 2024, but with attention patterns held fixed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from manyheads.models.hooks.sites import add_hook
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import Norm, is_norm

_ACTIVATIONS = tuple(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values())
# In a gated MLP: a projection that only such an MLP has, and the one that reads the product.
_GATED = {"gate_proj": "down_proj", "gate_up_proj": "down_proj", "wi_0": "wo"}


@contextmanager
def propagating_relevance(hooked: HookedModel) -> Iterator[None]:
    """Within this the model's outputs are as before, and its gradients follow the rules."""
    with ExitStack() as hooks:
        hooks.enter_context(add_hook(hooked.layers, "pattern", lambda _, pattern: pattern.detach()))
        for module in hooked.model.modules():
            if is_norm(module):
                hooks.enter_context(module.register_forward_hook(_fixed_divisor))
            elif isinstance(module, _ACTIVATIONS):
                hooks.enter_context(module.register_forward_hook(_identity_rule))
            for mark, reader in _GATED.items():
                if hasattr(module, mark):
                    hooks.enter_context(module.get_submodule(reader).register_forward_pre_hook(_half_each))
        yield


def _fixed_divisor(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    norm = Norm(module)
    return _with_gradient_of(norm.passed(inputs[0].float()) / norm.divisor(inputs[0]), output)


def _identity_rule(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    ratio = torch.where(inputs[0] == 0, 0, output / inputs[0]).detach()
    return _with_gradient_of(inputs[0] * ratio, output)


def _half_each(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    return (_with_gradient_of(inputs[0] / 2, inputs[0]),)


def _with_gradient_of(stand_in: Tensor, value: Tensor) -> Tensor:
    return value.detach() + (stand_in - stand_in.detach()).to(value.dtype)
