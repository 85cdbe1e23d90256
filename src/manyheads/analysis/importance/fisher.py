"""A second-order estimate, from one backward pass, of the divergence that mean-ablating a head would cause."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from manyheads.analysis.gradients import head_gradients
from manyheads.analysis.reduction import by_head
from manyheads.models.batch import Batch
from manyheads.models.layers import Layer
from manyheads.progress import track
from manyheads.shapes.ids import HeadId
from manyheads.tasks.task import Task


def fisher(
    task: Task, batches: Sequence[Batch], means: Mapping[Layer, Tensor], seed: int
) -> dict[HeadId, float]:
    """Half the sum of `(gradient · (z - mean z))²`, in nats a prediction, with labels drawn from the model."""
    generator = torch.Generator().manual_seed(seed)
    totals = {
        layer: torch.zeros(len(layer.numbers), dtype=torch.float64) for layer in task.subject.live_layers
    }
    predictions = 0
    for batch in track(batches, "Importance"):
        found, count = head_gradients(
            task, batch, lambda outputs: task.distribution.sampled_gradient(outputs, generator)
        )
        predictions += count
        for layer, (z, gradient) in found.items():
            effects = (gradient * (z - means[layer].to(z))).sum(-1)
            # With one prediction an example, all its tokens push the same label, so they add up before squaring.
            effects = effects if task.per_token else effects.sum(1, keepdim=True)
            totals[layer] += effects.cpu().double().square().sum((0, 1))
    return by_head({layer: total / (2 * predictions) for layer, total in totals.items()})
