"""Remove a number of heads, or as many as a budget allows."""

import math
from collections.abc import Collection, Sequence

from manyheads.edit.budget import Budget
from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.layerwise import Plan
from manyheads.edit.fit.optimizer import restore, snapshot
from manyheads.edit.journal import Tensors
from manyheads.edit.pruning.choosing import Chooser
from manyheads.edit.settings import Effort
from manyheads.edit.shapes import groups_of, is_loadable
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId
from manyheads.models.layers import Layer
from manyheads.models.weights.views import HeadWeights, read_weights, write_weights
from manyheads.runtimes.shapes import ShapeRules

_FULL_TRIALS = 2
_HOPELESS = 4  # a full fit does not mend a quick fit's drop of this many times the limit


def without(heads: Collection[HeadId]) -> Plan:
    def plan(layer: Layer) -> HeadWeights | None:
        kept = [index for index, head in enumerate(layer.heads) if head not in heads]
        return None if len(kept) == len(layer.head_ids) else read_weights(layer).keeping(kept)

    return plan


def require_loadable_without(heads: Collection[HeadId], layers: Sequence[Layer], rules: ShapeRules) -> None:
    sizes = {}
    for layer in layers:
        kept = [
            kv_head for head, kv_head in zip(layer.heads, layer.kv_of_head, strict=True) if head not in heads
        ]
        sizes[layer] = [len(members) for members in groups_of(kept)]
    if not is_loadable(sizes, rules):
        raise ManyheadsError(
            "the runtime cannot load the shape that these heads leave; let --remove or --keep choose the heads, "
            "or leave out --for"
        )


def prune_within(budget: Budget, counts: Sequence[int], chooser: Chooser, fitter: Fitter) -> None:
    """Leave the model with the largest of `counts` removed that was found to keep within the budget.

    It bisects with closed-form repair. A full fit costs far more, so it gets only a few tries beyond that.
    """
    layers = fitter.task.hooked.layers
    fit = fitter.settings.effort
    others = fitter.other_parameters()
    drops: dict[int, float] = {}

    def present() -> tuple[list[HeadWeights], Tensors]:
        return [read_weights(layer) for layer in layers], snapshot(others)

    def install(weights: tuple[list[HeadWeights], Tensors]) -> None:
        for layer, each in zip(layers, weights[0], strict=True):
            write_weights(layer, each)
        restore(others, weights[1])

    intact = best = present()

    def passes(index: int, effort: Effort) -> bool:
        nonlocal best
        install(intact)
        fitter.fit(without(set(chooser.heads(counts[index]))), effort, f"{effort}-{counts[index]}")
        kept = budget.is_kept()
        drops[index] = budget.drop
        if kept:
            best = present()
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

    found = bisect(-1, len(counts), Effort.QUICK if fit == Effort.FULL else fit)
    if fit == Effort.FULL:
        hopeless = min(
            (index for index in drops if index > found and drops[index] > _HOPELESS * budget.limit),
            default=len(counts),
        )
        further = bisect(found, hopeless, fit, _FULL_TRIALS)
        if further == found and found >= 0:
            passes(found, fit)
    install(best)
