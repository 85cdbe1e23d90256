"""Perplexity far into a long text. The text is the one that holds the needles, so it costs no pass of its own."""

from statistics import fmean
from typing import TYPE_CHECKING

from manyheads.evaluation.abilities.ability import Context, Perplexity

if TYPE_CHECKING:
    from manyheads.evaluation.abilities.predictions import Predictions

_STRETCH = 32  # tokens in one item, since neighbours' losses are not independent


def _measure(predictions: "Predictions", context: Context | None) -> list[float]:
    losses = [loss for read in predictions.documents(context) for loss in read.late_losses]
    starts = range(0, len(losses) - _STRETCH + 1, _STRETCH)
    return [fmean(losses[start : start + _STRETCH]) for start in starts]


LONG_PERPLEXITY = Perplexity(
    "long_perplexity", "Perplexity amid needles", _measure, "long", "it loses its way in a long text"
)
