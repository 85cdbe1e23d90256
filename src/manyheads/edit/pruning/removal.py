"""Slice heads out of a model: those that a plan leaves out, or as many as a budget allows."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from manyheads.edit.budget import Budget
from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.layerwise import Reshape
from manyheads.edit.fit.optimizer import restore, snapshot
from manyheads.edit.journal import Tensors
from manyheads.edit.pruning.choosing import Chooser
from manyheads.edit.settings import Effort
from manyheads.heads import HeadId
from manyheads.models.layers import Layer
from manyheads.models.weights.views import HeadWeights, read_weights, write_weights
from manyheads.plan import Plan

_FULL_TRIALS = 2
_HOPELESS = 4  # a full fit does not mend a quick fit's drop of this many times the limit


def without(layers: Sequence[Layer], heads: Collection[HeadId]) -> Plan:
    return Plan(
        tuple(
            layer.plan.keeping([head.head for head in layer.heads if head not in heads]) for layer in layers
        )
    )


def sliced_to(plan: Plan) -> Reshape:
    def reshape(layer: Layer) -> HeadWeights | None:
        kept = plan.layer(layer.plan.name).heads
        if kept == layer.head_ids:
            return None
        return read_weights(layer).keeping([layer.head_ids.index(head) for head in kept])

    return reshape


@dataclass(frozen=True)
class Weights:
    """A copy of all that a fit changes."""

    attention: list[HeadWeights]
    others: Tensors

    @classmethod
    def of(cls, fitter: Fitter) -> "Weights":
        return cls(
            [read_weights(layer) for layer in fitter.task.hooked.layers], snapshot(fitter.other_parameters())
        )

    def install(self, fitter: Fitter) -> None:
        for layer, weights in zip(fitter.task.hooked.layers, self.attention, strict=True):
            write_weights(layer, weights)
        restore(fitter.other_parameters(), self.others)


def deepest_within(
    budget: Budget, counts: Sequence[int], chooser: Chooser, fitter: Fitter
) -> tuple[int, Weights]:
    """The largest of `counts` that was found to keep within the budget, or 0, and the weights that did so.

    It bisects with closed-form repair. Gradient steps cost far more, so they get only a few tries beyond that.
    """
    fit = fitter.settings.effort
    drops: dict[int, float] = {}
    intact = Weights.of(fitter)
    best = 0, intact

    def passes(index: int, effort: Effort) -> bool:
        nonlocal best
        intact.install(fitter)
        fitter.fit(sliced_to(chooser.plan(counts[index])), effort, f"{effort}-{counts[index]}")
        kept = budget.is_kept()
        drops[index] = budget.drop
        if kept:
            best = counts[index], Weights.of(fitter)
        return kept

    def bisect(good: int, bad: int, effort: Effort, trials: float = math.inf) -> int:
        while bad - good > 1 and trials > 0:
            trials -= 1
            middle = (good + bad) // 2
            if passes(middle, effort):
                good = middle
            else:
                bad = middle
        return good

    found = bisect(-1, len(counts), Effort.QUICK if fitter.settings.takes_steps else fit)
    if fitter.settings.takes_steps:
        hopeless = min(
            (index for index in drops if index > found and drops[index] > _HOPELESS * budget.limit),
            default=len(counts),
        )
        further = bisect(found, hopeless, fit, _FULL_TRIALS)
        if further == found and found >= 0:
            passes(found, fit)
    intact.install(fitter)
    return best
