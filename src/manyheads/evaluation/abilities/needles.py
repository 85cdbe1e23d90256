"""Needles: of the values that a text states once, the share that the model gives back exactly."""

from typing import TYPE_CHECKING

from manyheads.evaluation.abilities.ability import Ability, Context

if TYPE_CHECKING:
    from manyheads.evaluation.abilities.predictions import Predictions


def _measure(predictions: "Predictions", context: Context | None) -> list[float]:
    return [
        float(all(read.right[position] for position in needle.positions))
        for read in predictions.documents(context)
        for needle in read.document.needles
    ]


_LOSS = "it is worse at finding a detail that was stated earlier"
NEEDLES = Ability("needles", "Needles", _measure, "long", _LOSS)
SHORT_NEEDLES = Ability("short_needles", "Needles", _measure, "short", _LOSS)
