"""Remove a number of heads, or as many as a budget allows."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from manyheads.checkpoints.formats import shares_position_bias
from manyheads.edit.fit.fitter import Fit, Fitter
from manyheads.edit.fit.layerwise import Plan
from manyheads.edit.fit.statistics import OutputMoments, output_moments
from manyheads.edit.journal import Tensors
from manyheads.edit.pruning.amount import uniform_shapes
from manyheads.edit.pruning.choosing import removal_order, surgeons_for, uniform_removal
from manyheads.heads import HeadId
from manyheads.models.layers import Layer
from manyheads.models.weights.views import HeadWeights, read_weights, write_weights

_FULL_TRIALS = 2


def without(heads: Collection[HeadId]) -> Plan:
    def plan(layer: Layer) -> HeadWeights | None:
        kept = [index for index, head in enumerate(layer.heads) if head not in heads]
        return None if len(kept) == len(layer.head_ids) else read_weights(layer).keeping(kept)

    return plan


class Chooser:
    """Measures the intact model once, and then says which heads go for any count."""

    def __init__(self, fitter: Fitter, *, repaired: bool, uniform: bool) -> None:
        self._subject, self._repaired, self._uniform = fitter.task.hooked, repaired, uniform

        def measure() -> Tensors:
            with fitter.fast():
                moments = output_moments(fitter.task, fitter.measured_batches, fitter.seed)
            return {
                f"{layer.name}.{name}": value
                for layer in moments
                for name, value in vars(moments[layer]).items()
            }

        stored = fitter.journal.remember("moments", measure)
        self._moments = {
            layer: OutputMoments(stored[f"{layer.name}.outputs"], stored[f"{layer.name}.gradients"])
            for layer in self._subject.live_layers
        }

    def heads(self, count: int) -> list[HeadId]:
        """Ask while the model is intact."""
        if not self._uniform:
            return self._order[:count]
        layers = self._subject.layers
        shape = uniform_shapes(layers)[(len(self._subject.heads) - count) // len(layers)]
        surgeons = surgeons_for(self._moments, repaired=self._repaired)
        return uniform_removal(surgeons, *shape, in_step=shares_position_bias(self._subject.model))

    @cached_property
    def _order(self) -> list[HeadId]:
        return removal_order(surgeons_for(self._moments, repaired=self._repaired))


def prune_within(
    budget: float,
    drop: Callable[[], float],
    counts: Sequence[int],
    chooser: Chooser,
    fitter: Fitter,
    fit: Fit,
) -> None:
    """Leave the model with the largest of `counts` removed that was found to keep `drop()` within the budget.

    It bisects with closed-form repair. A full fit costs far more, so it gets only a few tries beyond that.
    """
    layers = fitter.task.hooked.layers
    intact = best = [read_weights(layer) for layer in layers]
    drops: dict[int, float] = {}

    def install(weights: Sequence[HeadWeights]) -> None:
        for layer, each in zip(layers, weights, strict=True):
            write_weights(layer, each)

    def passes(index: int, effort: Fit) -> bool:
        nonlocal best
        install(intact)
        fitter.apply(without(set(chooser.heads(counts[index]))), effort, f"{effort}-{counts[index]}")
        drops[index] = drop()
        if drops[index] <= budget:
            best = [read_weights(layer) for layer in layers]
        return drops[index] <= budget

    def bisect(good: int, bad: int, effort: Fit, trials: float = math.inf) -> int:
        while bad - good > 1 and trials > 0:
            middle, trials = (good + bad) // 2, trials - 1
            good, bad = (middle, bad) if passes(middle, effort) else (good, middle)
        return good

    found = bisect(-1, len(counts), Fit.QUICK if fit == Fit.FULL else fit)
    if fit == Fit.FULL:
        hopeless = min(
            (index for index in drops if index > found and drops[index] > 4 * budget), default=len(counts)
        )
        if bisect(found, hopeless, fit, _FULL_TRIALS) == found >= 0:
            passes(found, fit)
    install(best)
