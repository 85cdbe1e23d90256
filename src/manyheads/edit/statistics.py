"""Second moments of what each layer's heads give, and of how much the model minds a change there."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.gradients import head_gradients
from manyheads.models.batch import Batch
from manyheads.models.layers import Layer
from manyheads.progress import track
from manyheads.tasks.task import Task


@dataclass(frozen=True)
class OutputMoments:
    """A Kronecker-factored curvature. Adding `z D` to what the heads pass to `W_O` costs about
    `trace(Dᵀ outputs D gradients) / 2` nats a prediction."""

    # Of z and a constant 1 after it. Each token counts by the size of its gradient, which keeps a first token's
    # huge activations in their place, and in a classifier's last layer leaves only the token that is read.
    outputs: Float[Tensor, "width+1 width+1"]
    gradients: Float[Tensor, "width width"]


def output_moments(task: Task, batches: Sequence[Batch], seed: int) -> dict[Layer, OutputMoments]:
    generator = torch.Generator().manual_seed(seed)
    outputs: dict[Layer, Tensor] = defaultdict(lambda: torch.zeros(()))
    gradients: dict[Layer, Tensor] = defaultdict(lambda: torch.zeros(()))
    predictions = 0
    for batch in track(batches, "Measuring heads"):
        found, count = head_gradients(
            task, batch, lambda given: task.distribution.sampled_gradient(given, generator)
        )
        predictions += count
        for layer, (z, gradient) in found.items():
            real = batch.queries(layer)[1]
            rows, pulls = (
                torch.nn.functional.pad(z[real].flatten(1), (0, 1), value=1),
                gradient[real].flatten(1),
            )
            rows = rows * pulls.norm(dim=-1, keepdim=True)
            outputs[layer] = outputs[layer] + rows.T @ rows
            gradients[layer] = gradients[layer] + pulls.T @ pulls
    return {
        layer: OutputMoments(
            (total / total[-1, -1].clamp(min=1e-30)).cpu(), (gradients[layer] / predictions).cpu()
        )
        for layer, total in outputs.items()
    }
