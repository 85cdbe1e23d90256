"""Remove a number of heads, or as many as a budget allows."""

import math
from collections.abc import Callable, Collection, Sequence

from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.layerwise import Plan
from manyheads.edit.pruning.choosing import Chooser
from manyheads.edit.session import EditSession
from manyheads.edit.settings import Effort
from manyheads.errors import ManyheadsError
from manyheads.evaluation.profile import Profile
from manyheads.evaluation.quality import measure_quality
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.layers import Layer
from manyheads.models.weights.views import HeadWeights, read_weights, write_weights

_FULL_TRIALS = 2


def without(heads: Collection[HeadId]) -> Plan:
    def plan(layer: Layer) -> HeadWeights | None:
        kept = [index for index, head in enumerate(layer.heads) if head not in heads]
        return None if len(kept) == len(layer.head_ids) else read_weights(layer).keeping(kept)

    return plan


def drop_measure(session: EditSession, before: Profile) -> Callable[[], float]:
    """How much worse the model now is: a rise in perplexity, or points of accuracy or agreement."""
    if not session.reference:
        raise ManyheadsError(
            "--max-drop needs text to keep out of the fitting, and the data is too short; give more"
        )
    if before.agreement is None:
        raise ManyheadsError(
            f"--max-drop counts perplexity, accuracy or agreement, and a {session.working.hooked.kind} has none; "
            "use --remove or --keep"
        )

    def drop() -> float:
        session.working.round_to_stored()
        now = measure_quality(Task(session.working.hooked), session.reference, copying=False)
        if before.perplexity and now.perplexity:
            return now.perplexity / before.perplexity - 1
        if before.accuracy is not None and now.accuracy is not None:
            return before.accuracy - now.accuracy
        return 1 - (now.agreement or 0)

    return drop


def prune_within(
    budget: float, drop: Callable[[], float], counts: Sequence[int], chooser: Chooser, fitter: Fitter
) -> None:
    """Leave the model with the largest of `counts` removed that was found to keep `drop()` within the budget.

    It bisects with closed-form repair. A full fit costs far more, so it gets only a few tries beyond that.
    """
    layers = fitter.task.hooked.layers
    fit = fitter.settings.effort
    intact = best = [read_weights(layer) for layer in layers]
    drops: dict[int, float] = {}

    def install(weights: Sequence[HeadWeights]) -> None:
        for layer, each in zip(layers, weights, strict=True):
            write_weights(layer, each)

    def passes(index: int, effort: Effort) -> bool:
        nonlocal best
        install(intact)
        fitter.fit(without(set(chooser.heads(counts[index]))), effort, f"{effort}-{counts[index]}")
        drops[index] = drop()
        if drops[index] <= budget:
            best = [read_weights(layer) for layer in layers]
        return drops[index] <= budget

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
            (index for index in drops if index > found and drops[index] > 4 * budget), default=len(counts)
        )
        further = bisect(found, hopeless, fit, _FULL_TRIALS)
        if further == found and found >= 0:
            passes(found, fit)
    install(best)
