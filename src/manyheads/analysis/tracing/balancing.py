"""Choose a large circuit so that the edges which it leaves out cancel.

Thousands of edges that are each too weak to keep lean to one side, and together they can hold a third of the metric.
So the edges that help are favoured over those that hinder, or the reverse, by a factor of at most four. That changes
only which of the weakest edges are kept. One secant step finds the factor at which the circuit matches the model.
"""

import math
from collections.abc import Callable

from torch import Tensor

from manyheads.analysis.tracing.edges import Edges, EdgeScores, Graph

# A tilt is the logarithm of the factor.
_TRIED_TILT = math.log(2)
_MOST_TILT = math.log(4)
_LEAST_CARRIED_OVER = 0.4


def balanced_circuit(
    graph: Graph, scores: EdgeScores, size: int, shortfall: Callable[[Edges], float]
) -> Edges:
    """`shortfall` runs a circuit on the prompts that were scored, and gives the model's metric less the circuit's."""
    if size >= graph.all_edges.sum():
        return graph.all_edges

    def tilted(tilt: float) -> Edges:
        return graph.strongest(_strengths(scores.sums.sum(0), scores.magnitudes.sum(0), tilt), size)

    level = tilted(0.0)
    missing = shortfall(level)
    tried = math.copysign(_TRIED_TILT, missing)
    gained = (missing - shortfall(tilted(tried))) * _carried_over(scores, size, tried)
    if not gained * missing > 0:
        return level
    return tilted(tried * min(missing / gained, _MOST_TILT / _TRIED_TILT))


def _strengths(sums: Tensor, magnitudes: Tensor, tilt: float) -> Tensor:
    return magnitudes * (tilt * (sums > 0)).exp()


def _carried_over(scores: EdgeScores, size: int, tilt: float) -> float:
    """The share of a tilt's gain that other prompts will see, since a weak edge's sign is partly chance.

    It is cross-validated on the scores alone: each fold judges the edges that the other folds would have chosen.
    """

    def gain(sums: Tensor, magnitudes: Tensor, judged: Tensor) -> float:
        tilted, level = (
            _strengths(sums, magnitudes, each).flatten().topk(size).indices for each in (tilt, 0.0)
        )
        return (judged.take(tilted).sum() - judged.take(level).sum()).item()

    sums, magnitudes = scores.sums.sum(0), scores.magnitudes.sum(0)
    seen = gain(sums, magnitudes, sums)
    if len(scores.sums) < 2 or not seen:
        return 1.0
    folds = zip(scores.sums, scores.magnitudes, strict=True)
    unseen = sum(gain(sums - own, magnitudes - own_magnitudes, own) for own, own_magnitudes in folds)
    return min(max(unseen / seen, _LEAST_CARRIED_OVER), 1.0)
