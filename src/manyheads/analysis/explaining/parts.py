"""The parts of a logit or of a score, and the check that they add up to it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.analysis.explaining.steps import Written
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.attached import open_contexts
from manyheads.models.model import HookedModel


class Part(NamedTuple):
    """Its node is a head's id, `MLP3`, `embed` or `bias`. A hybrid's block without attention has a `mixer2`, and
    the score of a key that is kept in few bits has a `rounding`."""

    node: str
    source: int | None  # the position that a head read, in a part of a prediction
    effect: float


@dataclass
class Tally:
    """Adds up what each node gave to each reader, on the CPU."""

    nodes: list[str]
    effects: Tensor  # [readers, nodes]
    reached: Tensor  # [readers, nodes]: whether the node came before the reader, on its stream

    @classmethod
    def empty(cls, nodes: list[str], readers: int) -> "Tally":
        shape = readers, len(nodes)
        return cls(nodes, torch.zeros(shape, dtype=torch.float64), torch.zeros(shape, dtype=torch.bool))

    def columns(self, written: Written) -> slice:
        first = self.nodes.index(written.nodes[0])
        return slice(first, first + len(written.nodes))

    def add(self, readers: Tensor, written: Written) -> None:
        self.effects[readers, self.columns(written)] += written.effects.cpu()
        self.reached[readers, self.columns(written)] = True

    def first_less_others(self) -> "Tally":
        return Tally(self.nodes, self.effects[:1] - self.effects[1:].mean(0), self.reached[:1])

    def parts(self, reader: int) -> list[Part]:
        """The largest first."""
        rows = zip(self.nodes, self.effects[reader].tolist(), self.reached[reader].tolist(), strict=True)
        return by_size([Part(node, None, effect) for node, effect, reached in rows if reached])

    def require_total(self, totals: Tensor, hooked: HookedModel, dtype: torch.dtype, what: str) -> None:
        """No part is ever made up from what is left, so a model that does more than is known of it shows here."""
        rounding = 1e-4 if dtype.itemsize >= 4 else 8 * torch.finfo(dtype).eps
        errors = (self.effects.sum(1) - totals.cpu()).abs()
        if (errors <= 10 * rounding + rounding * self.effects.abs().sum(1)).all():
            return
        cause = (
            f"{hooked.name} computes something that the family table does not declare, or has changed since"
        )
        if "patch" in open_contexts(hooked.model):
            cause = "explain cannot follow a patch of a stream, of a head's `output`, or of this head's q, k or scores"
        raise ManyheadsError(f"the parts of {what} miss it by {float(errors.max()):.3g}; {cause}")


def by_size(parts: list[Part]) -> list[Part]:
    """From the largest effect down to the most negative."""
    return sorted(parts, key=lambda part: -part.effect)
