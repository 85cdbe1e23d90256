"""Layer-wise relevance propagation as a changed backward pass: relevance is then an activation times its gradient.

The rules are those of Achtibat et al. 2024, but with attention patterns held fixed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from manyheads.errors import ManyheadsError
from manyheads.models.hooks.sites import add_hook
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import Norm, all_norms
from manyheads.models.weights.views import row_of, spec_of

_ACTIVATIONS = tuple(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values())


@contextmanager
def propagating_relevance(hooked: HookedModel) -> Iterator[None]:
    """Within this the model's outputs are as before, and its gradients follow the rules."""
    family = row_of(hooked.layers[0])
    if family.mixture_of_experts or family.no_attention_in:
        parts = "routing among experts" if family.mixture_of_experts else "blocks without attention"
        raise ManyheadsError(
            f"lrp has no rule for the {parts} of {hooked.name}; use the method fisher or ablation"
        )
    with ExitStack() as hooks:
        hooks.enter_context(add_hook(hooked.layers, "pattern", lambda _, pattern: pattern.detach()))
        for norm in all_norms(hooked):
            hooks.enter_context(norm.module.register_forward_hook(partial(_fixed_divisor, norm)))
        for module in hooked.model.modules():
            if isinstance(module, _ACTIVATIONS):
                hooks.enter_context(module.register_forward_hook(_identity_rule))
        if family.gated_mlp_if is None or getattr(hooked.model.config, family.gated_mlp_if):
            for layer in hooked.layers:
                if path := spec_of(layer).gated_mlp_out:
                    hooks.enter_context(layer.block.get_submodule(path).register_forward_pre_hook(_half_each))
        yield


def _fixed_divisor(norm: Norm, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return _with_gradient_of(norm.passed(inputs[0].float()) / norm.divisor(inputs[0]), output)


def _identity_rule(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    ratio = torch.where(inputs[0] == 0, 0, output / inputs[0]).detach()
    return _with_gradient_of(inputs[0] * ratio, output)


def _half_each(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    return (_with_gradient_of(inputs[0] / 2, inputs[0]),)


def _with_gradient_of(stand_in: Tensor, value: Tensor) -> Tensor:
    return value.detach() + (stand_in - stand_in.detach()).to(value.dtype)
