"""The loss's sensitivity to a gate on each head (Michel et al. 2019)."""

from functools import partial

import torch
from torch.nn.functional import normalize

from manyheads.analysis.gradients import head_gradients, loss_gradient
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.reduction import by_head
from manyheads.compute.distributed import all_sum, sharded_batches
from manyheads.heads import HeadId


def michel(ranker: Ranker) -> dict[HeadId, float]:
    """The mean absolute gate gradient of each example, scaled to a length of one in each layer."""
    task = ranker.task
    totals = {layer: torch.zeros(len(layer.head_ids)).double() for layer in task.hooked.live_layers}
    for batch, generator in sharded_batches(ranker.batches, ranker.seed, "Gate gradients"):
        found, _ = head_gradients(task, batch, partial(loss_gradient, task, batch, generator))
        for layer, (z, gradient) in found.items():
            totals[layer] += (z * gradient).sum((1, 3)).abs().sum(0).cpu()
    return by_head({layer: normalize(all_sum(total), dim=0, eps=1e-300) for layer, total in totals.items()})
