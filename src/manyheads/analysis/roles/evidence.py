"""A role's score for one head, with what it takes to judge it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from manyheads.analysis.reduction import Mean
from manyheads.errors import ManyheadsError
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.model import HookedModel
from manyheads.models.weights.embeddings import has_unembedding
from manyheads.models.weights.views import require_weights

# In a short context chance itself is high, so every label also asks for this much more than chance.
MARGIN = 0.3


@dataclass(frozen=True)
class Evidence:
    score: float
    chance: float | None
    threshold: float
    earned: bool
    detail: str = ""


# By role, then by head. A role that cannot apply to a head has no entry for it.
Findings = dict[str, dict[HeadId, Evidence]]


class UnmeasurableError(ManyheadsError):
    """Why one part of a census cannot be taken on this model. The census notes it and goes on."""


@contextmanager
def unmeasurable_if_refused() -> Iterator[None]:
    try:
        yield
    except ManyheadsError as refusal:
        raise UnmeasurableError(str(refusal)) from refusal


def require_logits(hooked: HookedModel) -> None:
    """For roles that are defined by what a head adds to the logits."""
    with unmeasurable_if_refused():
        require_weights(hooked, "a direct effect")
        Task(hooked).require_scorable("a direct effect")
    if not has_unembedding(hooked):
        raise UnmeasurableError("the unembedding is not a plain matrix")


def judged(
    mean: Mean, at_least: float, detail: Callable[[HeadId], str] = lambda _: ""
) -> dict[HeadId, Evidence]:
    """Label the heads that reach `at_least` and stand clear of chance."""
    thresholds = {head: max(at_least, chance + MARGIN) for head, chance in mean.chance.items()}
    return {
        head: Evidence(score, mean.chance[head], thresholds[head], score >= thresholds[head], detail(head))
        for head, score in mean.by_head.items()
    }
