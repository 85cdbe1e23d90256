"""Start a forward pass part of the way up, from what the blocks below gave last time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from manyheads.models.batch import Batch
from manyheads.models.hooks.attached import overridden
from manyheads.models.model import HookedModel


def blocks_of(hooked: HookedModel) -> list[nn.Module]:
    """The blocks that attend, in the order in which they run. Outside the family table the whole model is one block."""
    return list(dict.fromkeys(layer.block for layer in hooked.layers))


@dataclass(frozen=True)
class Replay:
    """One batch that has passed the first `depth` blocks.

    The model's own forward pass still builds masks and positions, so this needs no knowledge of a family:
    each finished block merely returns the last output of its stack.
    """

    hooked: HookedModel
    batch: Batch
    depth: int = 0
    finished: dict[bool, Any] = field(default_factory=dict)  # by whether the stack is the decoder

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Within this, running the model on the batch skips the finished blocks."""
        with ExitStack() as stack:
            passed = {layer.block: layer.blocks_before for layer in self.hooked.layers}
            for block, in_decoder in self._blocks()[: self.depth]:
                for skipped in (*passed[block], block):
                    stack.enter_context(_returning(skipped, self.finished[in_decoder]))
            yield

    def run(self, until: nn.Module | None = None) -> None:
        with self.resumed():
            self.hooked.run(self.batch, until)

    def advanced(self) -> "Replay":
        """Run one more block."""
        block, in_decoder = self._blocks()[self.depth]
        outputs = []
        with torch.no_grad(), block.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self.run(block)
        return Replay(self.hooked, self.batch, self.depth + 1, self.finished | {in_decoder: outputs[0]})

    def completed(self) -> "Replay":
        """Run all remaining blocks."""
        replay = self
        while replay.depth < len(self._blocks()):
            replay = replay.advanced()
        return replay

    def _blocks(self) -> list[tuple[nn.Module, bool]]:
        return list({layer.block: layer.in_decoder for layer in self.hooked.layers}.items())


def _returning(block: nn.Module, output: Any) -> AbstractContextManager[None]:
    return replaced_forward(block, lambda *_, **__: output)


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return overridden(module, "forward", forward)
