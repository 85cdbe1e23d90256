"""A layer's keys and values as its projections give them, before any norm or rotation."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.rotary import rotated
from manyheads.models.weights.views import qkv_projections, split_outputs


@contextmanager
def keeping_projections(layers: Sequence[Layer]) -> Iterator[dict[Layer, list[Tensor]]]:
    """Collect the outputs that hold each layer's keys and values, ready to be differentiated against."""
    kept: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}

    def keep(layer: Layer, _: nn.Module, __: tuple[Tensor, ...], output: Tensor) -> Tensor:
        kept[layer].append(output if output.requires_grad else output.detach().requires_grad_())
        return kept[layer][-1]

    with ExitStack() as hooks:
        for layer in layers:
            for projection in qkv_projections(layer)[-2:]:
                hooks.enter_context(projection.register_forward_hook(partial(keep, layer)))
        yield kept


def keys_and_values(layer: Layer, kept: Sequence[Tensor]) -> list[Tensor]:
    """From what `keeping_projections` kept, or its gradients, to two of [batch, key, kv_heads, d_head]."""
    if len(kept) == 1:
        return split_outputs(layer, [kept[0].detach()])[1:]
    return [output.detach().float().unflatten(-1, (-1, layer.d_head)) for output in kept]


def has_key_norm(layer: Layer) -> bool:
    return layer.traits.qk_norms is not None


def rotary_width(hooked: HookedModel, layer: Layer) -> int:
    """How many of a head's leading dimensions turn under RoPE."""
    identity = torch.eye(layer.d_head, device=layer.device)[None]
    return int((rotated(hooked, layer, identity, 1) != identity).any(1).sum())
