"""The loss's sensitivity to a gate on each head (Michel et al. 2019)."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from manyheads.analysis.gradients import head_gradients
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.reduction import by_head
from manyheads.evaluation.distributions import Categorical
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.batch import UNSCORED, Batch
from manyheads.runtime.distributed import all_sum, sharded_batches


def michel(ranker: Ranker) -> dict[HeadId, float]:
    """The mean absolute gate gradient of each example, scaled to a length of one in each layer."""
    task = ranker.task
    totals = {layer: torch.zeros(len(layer.head_ids)).double() for layer in task.hooked.live_layers}
    for batch, generator in sharded_batches(ranker.batches, ranker.seed, "Gate gradients"):
        found, _ = head_gradients(task, batch, partial(_loss_gradient, task, batch, generator))
        for layer, (z, gradient) in found.items():
            totals[layer] += (z * gradient).sum((1, 3)).abs().sum(0).cpu()
    return by_head({layer: normalize(all_sum(total), dim=0, eps=1e-300) for layer, total in totals.items()})


def _loss_gradient(task: Task, batch: Batch, generator: torch.Generator, outputs: Tensor) -> Tensor:
    """The model's own answer stands in for a missing label."""
    if not isinstance(task.distribution, Categorical):
        return task.distribution.sampled_gradient(outputs, generator)
    answers = outputs.argmax(-1)
    labels = task.labels(batch)
    if labels is not None:
        answers = torch.where(labels == UNSCORED, answers, labels)
    return outputs.softmax(-1).scatter_add_(1, answers[:, None], -torch.ones_like(outputs[:, :1]))
