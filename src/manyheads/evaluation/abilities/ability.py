"""What an ability declares, and the statistics of its items."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from manyheads.evaluation.abilities.predictions import Predictions

Context = Literal["short", "long", "tasks"]

_NORMAL_95 = 1.96
_WEAKEST_SHARE = 0.2  # below this, an edit has too little to lose for the figure to show it
_COLLAPSED_SHARE = 0.75  # of the intact model's
_COLLAPSED_PERPLEXITY = 2.0  # times the intact model's
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Ability:
    """A share from 0 to 1: the mean of the scores that `measure` gives, one for each item."""

    key: str  # in JSON, and the attribute of a profile
    title: str
    measure: Callable[["Predictions", Context | None], list[float]]
    context: Context | None = None  # None where the items have no long text
    loss: str = ""  # what a fall means to a user, as the end of a sentence

    def label(self, contexts: Mapping[str, int]) -> str:
        return f"{self.title} at {contexts[self.context]:,} tokens" if self.context else self.title

    def figure(self, scores: Sequence[float]) -> float:
        return fmean(scores)

    def error(self, scores: Sequence[float]) -> float | None:
        """Half the width of the figure's 95% confidence interval."""
        if set(scores) <= {0, 1}:
            # Two more right and two more wrong, so that a perfect score has an error too (Agresti and Coull 1998).
            return margin([*scores, 0, 0, 1, 1])
        error = margin(scores)
        # From two or three items, Student's interval reaches far beyond every share that there is.
        return None if error is None else min(error, max(self.figure(scores), 1 - self.figure(scores)))

    def change_error(self, before: Sequence[float], after: Sequence[float]) -> float | None:
        """The same for the change. Both models had the same items, so the items' own difficulty cancels."""
        return margin([new - old for old, new in zip(before, after, strict=True)])

    def too_weak(self, before: Sequence[float]) -> bool:
        return self.figure(before) < _WEAKEST_SHARE

    def fell(self, before: Sequence[float], after: Sequence[float]) -> bool:
        error = self.change_error(before, after)
        if error is None or self.too_weak(before):
            return False
        return self.figure(before) - self.figure(after) > error

    def collapsed(self, before: Sequence[float], after: Sequence[float]) -> bool:
        # Too few items to give an error are no sign that nothing was lost.
        by_chance = self.figure(before) - self.figure(after) <= (self.change_error(before, after) or 0)
        lost = self.figure(after) < _COLLAPSED_SHARE * self.figure(before)
        return lost and not by_chance and not self.too_weak(before)

    def show(self, figure: float) -> str:
        return f"{figure:.0%}"

    def show_with_error(self, figure: float, error: float | None) -> str:
        if error is None:
            return self.show(figure)
        if figure - error < 0 or figure + error > 1:
            return f"{figure:.0%} ({max(0, figure - error):.0%} to {min(1, figure + error):.0%})"
        return f"{figure:.0%} ± {error:.0%}"

    def show_change(self, change: float, error: float | None) -> str:
        return f"{round(100 * change):+}" + ("" if error is None else f" ± {100 * error:.0f}") + " points"


class Perplexity(Ability):
    """Each item's score is a mean loss in nats."""

    def figure(self, scores: Sequence[float]) -> float:
        return math.exp(min(fmean(scores), _LARGEST_EXPONENT))

    def error(self, scores: Sequence[float]) -> float | None:
        nats = margin(scores)
        return None if nats is None else nats * self.figure(scores)

    def change_error(self, before: Sequence[float], after: Sequence[float]) -> float | None:
        nats = super().change_error(before, after)
        return None if nats is None else nats * self.figure(after)

    def too_weak(self, before: Sequence[float]) -> bool:
        return False

    def fell(self, before: Sequence[float], after: Sequence[float]) -> bool:
        # Nearly every edit raises perplexity by more than its error, so only a collapse is worth a warning.
        return self.collapsed(before, after)

    def collapsed(self, before: Sequence[float], after: Sequence[float]) -> bool:
        return self.figure(after) > _COLLAPSED_PERPLEXITY * self.figure(before)

    def show(self, figure: float) -> str:
        return f"{figure:,.2f}"

    def show_with_error(self, figure: float, error: float | None) -> str:
        return self.show(figure) + ("" if error is None else f" ± {self.show(error)}")

    def show_change(self, change: float, error: float | None) -> str:
        return ("-" if change < 0 else "+") + self.show_with_error(abs(change), error)


def margin(values: Sequence[float]) -> float | None:
    """Half the width of the 95% confidence interval of a mean; None where the values cannot show it."""
    freedom = len(values) - 1
    # Two short passages can score alike by chance, which does not show that there is no spread.
    tied = freedom == 1 and values[0] == values[1] and 0 < abs(values[0]) < 1
    if freedom < 1 or tied:
        return None
    # Student's t, by the first terms of its expansion around the normal quantile.
    quantile = _NORMAL_95 + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3
    return quantile * stdev(values) / math.sqrt(len(values))
