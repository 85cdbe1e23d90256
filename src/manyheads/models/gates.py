"""Gates: a pre-hook on each output projection, which sees and may change every head's output `z`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from manyheads.models.layers import Layer
from manyheads.shapes.ids import HeadId

# Takes z as [batch, query, heads, d_head]; returns its replacement, or None to leave it.
Gate = Callable[[Layer, Tensor], Tensor | None]


@contextmanager
def gated(layers: Sequence[Layer], gate: Gate) -> Iterator[None]:
    """Pass the head outputs of `layers` through `gate`, under any attention backend."""
    with ExitStack() as hooks:
        for layer in layers:
            if layer.numbers:
                hooks.enter_context(layer.out.register_forward_pre_hook(_hook(layer, gate)))
        yield


def _hook(layer: Layer, gate: Gate) -> Callable[[nn.Module, tuple[Tensor, ...]], tuple[Tensor, ...] | None]:
    turns = layer.turns()

    def hook(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if not next(turns):
            return None
        z = gate(layer, arguments[0].unflatten(-1, (len(layer.numbers), -1)))
        return None if z is None else (z.flatten(-2), *arguments[1:])

    return hook


@contextmanager
def ablated(
    layers: Sequence[Layer], heads: Collection[HeadId], means: Mapping[Layer, Tensor] | None = None
) -> Iterator[None]:
    """Replace the outputs of `heads` by zero, or by their rows of `means` ([heads, d_head] a layer)."""
    chosen = {layer: torch.tensor([head in heads for head in layer.heads]) for layer in layers}

    def replace(layer: Layer, z: Tensor) -> Tensor:
        stand_in = z.new_zeros(()) if means is None else means[layer].to(z)
        return torch.where(chosen[layer].to(z.device)[:, None], stand_in, z)

    with gated([layer for layer in layers if chosen[layer].any()], replace):
        yield
