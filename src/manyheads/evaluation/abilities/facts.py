"""Facts: the share of short completions, about places, words, sums and code, that the model gets right."""

from typing import TYPE_CHECKING

from manyheads.evaluation.abilities.ability import Ability, Context

if TYPE_CHECKING:
    from manyheads.evaluation.abilities.predictions import Predictions


def _measure(predictions: "Predictions", _: Context | None) -> list[float]:
    return [float(right) for right in predictions.completes(predictions.items.facts)]


FACTS = Ability("facts", "Facts", _measure, loss="it has forgotten common things that it knew")
