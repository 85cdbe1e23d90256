"""A second-order estimate, from one backward pass, of the divergence that mean-ablating a head would cause."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from manyheads.analysis.gradients import head_gradients
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.reduction import by_head
from manyheads.heads import HeadId
from manyheads.runtime.distributed import all_sum, sharded_batches

_WINDOW = 4


def fisher(ranker: Ranker) -> dict[HeadId, float]:
    """Half the sum of `(gradient · (z - mean z))²`, in nats a prediction, with labels drawn from the model."""
    task = ranker.task
    means = ranker.replacements()
    totals = {
        layer: torch.zeros(len(layer.head_ids), dtype=torch.float64) for layer in task.hooked.live_layers
    }
    predictions = 0
    for batch, generator in sharded_batches(ranker.batches, ranker.seed, "Importance"):
        found, count = head_gradients(
            task, batch, partial(task.distribution.sampled_gradient, generator=generator)
        )
        predictions += count
        for layer, (z, gradient) in found.items():
            effects = (gradient * (z if means is None else z - means[layer].to(z))).sum(-1).cpu().double()
            # With one prediction an example, all its tokens push the same label, so they add up before squaring.
            effects = _in_windows(effects) if task.per_token else effects.sum(1, keepdim=True)
            totals[layer] += effects.square().sum((0, 1))
    predictions = all_sum(predictions)
    return by_head({layer: all_sum(total) / (2 * predictions) for layer, total in totals.items()})


def _in_windows(effects: Tensor) -> Tensor:
    """Sums over every run of a few tokens, scaled so that independent effects keep their sum of squares.

    Neighbours push the same predictions, which squaring each token alone would miss. Squaring a whole text's sum
    would miss nothing, but leave one noisy sample a text.
    """
    return pad(effects, (0, 0, _WINDOW - 1, _WINDOW - 1)).unfold(1, _WINDOW, 1).sum(-1) / _WINDOW**0.5
