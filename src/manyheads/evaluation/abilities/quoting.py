"""Quoting: given the start of an earlier passage, the share of its other tokens that the model repeats."""

from statistics import fmean
from typing import TYPE_CHECKING

from manyheads.evaluation.abilities.ability import Ability, Context

if TYPE_CHECKING:
    from manyheads.evaluation.abilities.predictions import Predictions


def _measure(predictions: "Predictions", context: Context | None) -> list[float]:
    # A passage is one item, because its tokens are right or wrong together.
    return [
        fmean(read.right[position] for position in quote.positions)
        for read in predictions.documents(context)
        for quote in read.document.quotes
    ]


_LOSS = "it is worse at repeating an earlier passage word for word"
QUOTING = Ability("quoting", "Quoting", _measure, "long", _LOSS)
SHORT_QUOTING = Ability("short_quoting", "Quoting", _measure, "short", _LOSS)
