"""A role's score for one head, with what it takes to judge it."""

from collections.abc import Callable
from dataclasses import dataclass

from manyheads.analysis.reduction import Mean
from manyheads.shapes.ids import HeadId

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


def judged(
    mean: Mean, at_least: float, detail: Callable[[HeadId], str] = lambda _: ""
) -> dict[HeadId, Evidence]:
    """Label the heads that reach `at_least` and stand clear of chance."""
    thresholds = {head: max(at_least, chance + MARGIN) for head, chance in mean.chance.items()}
    return {
        head: Evidence(score, mean.chance[head], thresholds[head], score >= thresholds[head], detail(head))
        for head, score in mean.by_head.items()
    }
