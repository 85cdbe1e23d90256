"""The residual stream that an attention layer reads and adds to, and what the MLP after it adds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from manyheads.models.hooks.blocks import hook_mlp, hook_stream
from manyheads.models.layers import Layer


@contextmanager
def watching_residual(layers: Sequence[Layer], look: Callable[[Layer, Tensor], None]) -> Iterator[None]:
    """Show `look` the stream, [batch, query, d_model], just before each layer in the family table reads it."""
    with ExitStack() as hooks:
        for layer in layers:
            if layer.spec is not None:
                norm = layer.spec.norm if layer.pre_norm else None
                reader = layer.block.get_submodule(norm) if norm else layer.attention
                hooks.enter_context(hook_stream(reader, partial(look, layer)))
        yield


@contextmanager
def watching_output_scale(layers: Sequence[Layer], look: Callable[[Layer, Tensor], None]) -> Iterator[None]:
    """Where a norm or a constant scales the attention's output, show `look` the factor for each token."""

    def hook(layer: Layer, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        size_before = arguments[0].detach().float().norm(dim=-1).clamp(min=1e-30)
        look(layer, output.detach().float().norm(dim=-1) / size_before)

    with ExitStack() as hooks:
        for layer in layers:
            if layer.spec is not None and layer.spec.out_norm:
                norm = layer.block.get_submodule(layer.spec.out_norm)
                hooks.enter_context(norm.register_forward_hook(partial(hook, layer)))
            elif layer.residual_scale != 1:
                look(layer, torch.tensor(layer.residual_scale))
        yield


def has_mlp(layer: Layer) -> bool:
    """Whether the family table knows of an MLP straight after this attention layer."""
    return layer.spec is not None and bool(layer.spec.mlp)


@contextmanager
def add_mlp_hook(layers: Sequence[Layer], hook: Callable[[Layer, Tensor], Tensor | None]) -> Iterator[None]:
    """Pass each MLP's output, before any norm, through `hook`. OPT's has its batch and positions in one axis."""
    with ExitStack() as hooks:
        for layer in layers:
            if layer.spec is not None and layer.spec.mlp:
                last = layer.block.get_submodule(layer.spec.mlp[-1])
                hooks.enter_context(hook_mlp(last, partial(hook, layer)))
        yield


@contextmanager
def recording_mlps(layers: Sequence[Layer]) -> Iterator[dict[Layer, Tensor]]:
    recorded: dict[Layer, Tensor] = {}
    with add_mlp_hook(layers, recorded.__setitem__):
        yield recorded
