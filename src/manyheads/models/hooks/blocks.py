"""A model's blocks, with or without attention: the stream that enters each, and what its MLP gives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from manyheads.heads import layer_name
from manyheads.models.hooks.attached import after_forward, before_forward
from manyheads.models.layers import Layer, blocks_path


@dataclass(frozen=True, eq=False)
class Block:
    stack: str  # cross-attention is in the blocks of "dec"
    index: int
    module: nn.Module
    layers: tuple[Layer, ...]  # two in an encoder-decoder's decoder, and none in some blocks of a hybrid
    like: Layer  # a layer of its stack, whose row in the family table says where the MLP and the norms are

    @property
    def name(self) -> str:
        return layer_name(self.stack, self.index)

    @property
    def mlp_name(self) -> str:
        return f"{self.stack}.MLP{self.index}" if self.stack else f"MLP{self.index}"

    @property
    def mlp(self) -> nn.Module | None:
        """The module whose output is the MLP's."""
        spec = self.like.spec
        path = spec and (spec.mlp[-1] if spec.mlp else spec.experts)
        return self.module.get_submodule(path) if path else None


def find_blocks(layers: Sequence[Layer]) -> list[Block]:
    """The blocks in the order in which they run. Outside the family table none is known."""
    blocks = []
    for in_decoder in (False, True):
        side = [layer for layer in layers if layer.in_decoder == in_decoder]
        if not side or (spec := side[-1].spec) is None:
            continue
        model = side[-1].model
        for index, module in enumerate(model.base_model.get_submodule(blocks_path(model, spec))):
            own = tuple(layer for layer in side if layer.block is module)
            blocks.append(Block(side[0].stack, index, module, own, side[-1]))
    return blocks


def stream_argument(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """The hidden states among the arguments of a block or of an attention module."""
    return arguments[0] if arguments else keywords["hidden_states"]


def hook_stream(module: nn.Module, hook: Callable[[Tensor], Tensor | None]) -> AbstractContextManager[None]:
    """Pass the hidden states that enter a module through `hook`."""

    def call(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        stream = hook(stream_argument(arguments, keywords))
        if stream is None:
            return None
        return (
            ((stream, *arguments[1:]), keywords) if arguments else ((), keywords | {"hidden_states": stream})
        )

    return before_forward(module, call)


def hook_mlp(mlp: nn.Module, hook: Callable[[Tensor], Tensor | None]) -> AbstractContextManager[None]:
    """Pass an MLP's output, before any norm, through `hook`. OPT's has its batch and positions in one axis."""

    def call(_: nn.Module, __: object, output: Any) -> Any:
        if isinstance(output, Tensor):
            return hook(output)
        # A mixture of experts gives its router's scores too.
        replacement = hook(output[0])
        return None if replacement is None else (replacement, *output[1:])

    return after_forward(mlp, call)
