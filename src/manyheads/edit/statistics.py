"""Second moments of what each layer's heads give, and of how much the model minds a change there."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.gradients import head_gradients
from manyheads.models.batch import Batch
from manyheads.models.keys_values import keeping_projections, keys_and_values
from manyheads.models.layers import Layer
from manyheads.models.subject import require_finite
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
        found, count = head_gradients(task, batch, partial(_sampled_gradient, task, generator))
        predictions += count
        for layer, (z, gradient) in found.items():
            real = batch.queries(layer)[1]
            pulls = gradient[real].flatten(1)
            outputs[layer] = outputs[layer] + _weighted_moments(z[real].flatten(1), pulls)
            gradients[layer] = gradients[layer] + pulls.T @ pulls
    return {
        layer: OutputMoments(_normalised(total), (gradients[layer] / predictions).cpu())
        for layer, total in outputs.items()
    }


def key_value_moments(
    task: Task, layers: Sequence[Layer], batches: Sequence[Batch], seed: int
) -> dict[str, Tensor]:
    """For each layer `L`: `L.keys` and `L.values` as `OutputMoments.outputs`, and `L.key_gradients` and
    `L.value_gradients` as [kv_heads, d_head, d_head]."""
    generator = torch.Generator().manual_seed(seed)
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    predictions = 0
    for batch in track(batches, "Measuring keys and values"):
        with torch.enable_grad(), keeping_projections(layers) as kept:
            outputs = task.outputs(batch)
        predictions += len(outputs)
        seeded = _sampled_gradient(task, generator, outputs.detach())
        gradients = iter(
            torch.autograd.grad(outputs, [each for layer in layers for each in kept[layer]], seeded)
        )
        for layer in layers:
            real = batch.keys(layer)[1]
            pulled = keys_and_values(layer, [next(gradients) for _ in kept[layer]])
            for name, rows, pulls in zip(
                ("key", "value"), keys_and_values(layer, kept[layer]), pulled, strict=True
            ):
                require_finite(pulls, "gradients")
                totals[f"{layer.name}.{name}s"] = totals[f"{layer.name}.{name}s"] + _weighted_moments(
                    rows[real].flatten(1), pulls[real].flatten(1)
                )
                totals[f"{layer.name}.{name}_gradients"] = totals[
                    f"{layer.name}.{name}_gradients"
                ] + torch.einsum("thd,the->hde", pulls[real], pulls[real])
    return {
        name: _normalised(total) if total.ndim == 2 else (total / predictions).cpu()
        for name, total in totals.items()
    }


def _sampled_gradient(task: Task, generator: torch.Generator, outputs: Tensor) -> Tensor:
    return task.distribution.sampled_gradient(outputs / task.distribution.temperature, generator)


def _weighted_moments(rows: Float[Tensor, "tokens width"], pulls: Float[Tensor, "tokens width"]) -> Tensor:
    weighted = torch.nn.functional.pad(rows, (0, 1), value=1) * pulls.norm(dim=-1, keepdim=True)
    return weighted.T @ weighted


def _normalised(moments: Tensor) -> Tensor:
    return moments.div_(moments[-1, -1].clamp(min=1e-30)).cpu()
