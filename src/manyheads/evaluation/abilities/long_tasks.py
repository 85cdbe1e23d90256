"""The long tasks: of the strings that a greedy reply should hold, the share that it does."""

from functools import partial
from typing import TYPE_CHECKING

from manyheads.evaluation.abilities.ability import Ability, Context

if TYPE_CHECKING:
    from manyheads.evaluation.abilities.predictions import Predictions


def _measure(key: str, predictions: "Predictions", _: Context | None) -> list[float]:
    return predictions.task(key)


LONG_TASKS = tuple(
    Ability(key, title, partial(_measure, key), "tasks", f"it is worse at {skill}")
    for key, title, skill in (
        ("many_keys", "Many keys", "finding one entry among many that look alike"),
        ("many_values", "Many values", "gathering all that a long text says about one thing"),
        ("tracking", "Tracking", "following a chain of references through a long text"),
        ("common_words", "Common words", "summing up a whole text"),
    )
)
