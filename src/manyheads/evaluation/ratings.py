"""How well a model orders pairs of texts as people did."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from manyheads.models.batch import Rating

_FEWEST_PAIRS = 3


def rated_spearman(rated: Sequence[tuple[Rating, Tensor]]) -> float | None:
    """From an embedding model's unit vector for each text, or from a cross-encoder's one number for each pair."""
    rows = defaultdict(list)
    for rating, output in rated:
        rows[rating].append(output)
    predicted = [_predicted(torch.stack(outputs)) for outputs in rows.values()]
    if len(rows) < _FEWEST_PAIRS:
        return None
    ranks = torch.stack([_ranks(predicted), _ranks([rating.score for rating in rows])])
    correlation = ranks.corrcoef()[0, 1]
    return None if correlation.isnan() else correlation.item()


def _predicted(outputs: Tensor) -> float:
    if outputs.shape[1] == 1:
        return outputs[0].item()
    # The first text has a cosine of 1 to itself, and to its copy if the data holds the pair twice.
    return (outputs @ outputs[0]).min().item()


def _ranks(values: Sequence[float]) -> Tensor:
    """Equal values share their mean rank."""
    _, which, counts = torch.tensor(values).unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts - 1) / 2)[which]
