"""Second moments of what each layer's heads give, and of how much the model minds a change there."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.gradients import believable_share, head_gradients
from manyheads.analysis.importance.squared_effects import SquaredEffects
from manyheads.compute.distributed import all_sum, sharded_batches
from manyheads.compute.memory import return_freed_memory
from manyheads.evaluation.distributions import Categorical
from manyheads.evaluation.task import Task
from manyheads.models.batch import Batch
from manyheads.models.hooks.keys_values import keeping_projections, keys_and_values
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer
from manyheads.models.model import require_finite

_MOST_RESCALING = 30  # beyond this, a head's output hardly varies and the ratio is float noise


def output_moments(
    task: Task, batches: Sequence[Batch], seed: int, most_confidence: float
) -> dict[str, Tensor]:
    """A Kronecker-factored curvature for each layer `L`. Adding `z D` to what its heads pass to `W_O` costs about
    `trace(Dᵀ L.outputs D L.gradients) / 2` nats a prediction.

    `L.outputs` holds the moments of z and a constant 1. Each token counts by the size of its gradient, which keeps a
    first token's huge activations in their place, and in a classifier's last layer leaves only the token that is read.
    """
    layers = task.hooked.live_layers
    outputs = {layer: torch.zeros(()) for layer in layers}
    gradients = dict(outputs)
    in_runs = {
        layer: SquaredEffects(task, layer, False) for layer in layers if task.hooked.kind == Kind.CAUSAL
    }
    predictions = 0
    for batch, generator in sharded_batches(batches, seed, "Measuring heads"):
        found, count = head_gradients(
            task, batch, partial(_sampled_gradient, task, generator, most_confidence)
        )
        predictions += count
        for layer, (z, gradient) in found.items():
            real = batch.queries(layer)[1]
            if in_runs:
                in_runs[layer].add(z, gradient, real)
            rows, grads = z[real], gradient[real]
            if isinstance(task.distribution, Categorical):
                # One token with a runaway gradient would otherwise outweigh the whole text.
                grads = grads * believable_share(rows, grads, rows.mean(0)).amin(1)[:, None, None]
            grads = grads.flatten(1)
            outputs[layer] = _added(outputs[layer], _weighted_moments(rows.flatten(1), grads))
            gradients[layer] = _added(gradients[layer], grads.T @ grads)
    return_freed_memory()
    predictions = all_sum(predictions)
    moments = {}
    for layer in layers:
        of_outputs = _normalised(all_sum(outputs[layer].cpu()))
        of_gradients = all_sum(gradients[layer].cpu())
        if in_runs:
            of_gradients = _rescaled(of_gradients, of_outputs, in_runs[layer].total())
        moments[f"{layer.name}.outputs"] = of_outputs
        moments[f"{layer.name}.gradients"] = of_gradients / predictions
    return moments


def _rescaled(gradients: Tensor, outputs: Tensor, squared_effects: Float[Tensor, " heads"]) -> Tensor:
    """With each head's gradients scaled so that ablating it to its mean has these squared effects.

    The two factors take every token by itself. But a copying head's effects on neighbouring tokens add up, and those
    of a head that tracks the position cancel.
    """
    heads, mean = len(squared_effects), outputs[-1, :-1].double()
    covariance = outputs[:-1, :-1].double() - mean[:, None] * mean
    by_pair = (covariance * gradients).unflatten(0, (heads, -1)).unflatten(2, (heads, -1))
    factors = (squared_effects / by_pair.sum((1, 3)).diagonal()).nan_to_num(1.0)
    scales = factors.clamp(1 / _MOST_RESCALING, _MOST_RESCALING).sqrt().to(gradients.dtype)
    scales = scales.repeat_interleave(len(gradients) // heads)
    return gradients * scales[:, None] * scales


def key_value_moments(
    task: Task, layers: Sequence[Layer], batches: Sequence[Batch], seed: int, most_confidence: float
) -> dict[str, Tensor]:
    """For each layer `L`: `L.keys` and `L.values` as `L.outputs` above, and `L.keys.gradients` and
    `L.values.gradients` as [kv_heads, d_head, d_head]."""
    names = [f"{layer.name}.{side}" for layer in layers for side in ("keys", "values")]
    moments = {name: torch.zeros(()) for name in names}
    metrics = dict(moments)
    predictions = 0
    for batch, generator in sharded_batches(batches, seed, "Measuring keys and values"):
        with torch.enable_grad(), keeping_projections(layers) as kept:
            outputs = task.outputs(batch)
        predictions += len(outputs)
        seeded = _sampled_gradient(task, generator, most_confidence, outputs.detach())
        gradients = iter(
            torch.autograd.grad(outputs, [each for layer in layers for each in kept[layer]], seeded)
        )
        for layer in layers:
            real = batch.keys(layer)[1]
            layer_grads = keys_and_values(layer, [next(gradients) for _ in kept[layer]])
            for side, rows, grads in zip(
                ("keys", "values"), keys_and_values(layer, kept[layer]), layer_grads, strict=True
            ):
                require_finite(grads, "gradients")
                name = f"{layer.name}.{side}"
                rows, grads = rows[real], grads[real]
                moments[name] = _added(moments[name], _weighted_moments(rows.flatten(1), grads.flatten(1)))
                metrics[name] = _added(metrics[name], torch.einsum("thd,the->hde", grads, grads))
    return_freed_memory()
    predictions = all_sum(predictions)
    return {name: _normalised(all_sum(moments[name].cpu())) for name in names} | {
        f"{name}.gradients": all_sum(metrics[name].cpu()) / predictions for name in names
    }


def _sampled_gradient(
    task: Task, generator: torch.Generator, most_confidence: float, outputs: Tensor
) -> Tensor:
    outputs = outputs / task.distribution.temperature
    if task.hooked.kind == Kind.CAUSAL:
        # A sure prediction has no gradient, so the heads that quote or recall a fact would look free to remove.
        top, tokens = outputs.max(-1, keepdim=True)
        rest = outputs.scatter_(1, tokens, -torch.inf).logsumexp(-1, keepdim=True)
        outputs.scatter_(1, tokens, top.minimum(rest + math.log(most_confidence / (1 - most_confidence))))
    return task.distribution.sampled_gradient(outputs, generator)


def _weighted_moments(rows: Float[Tensor, "tokens width"], grads: Float[Tensor, "tokens width"]) -> Tensor:
    weighted = torch.nn.functional.pad(rows, (0, 1), value=1) * grads.norm(dim=-1, keepdim=True)
    return weighted.T @ weighted


def _added(total: Tensor, term: Tensor) -> Tensor:
    """In place after the first term: new sums would be strewn among a pass's tensors, and pin the heap."""
    return total.add_(term) if total.ndim else term


def _normalised(moments: Tensor) -> Tensor:
    return moments.div_(moments[-1, -1].clamp(min=1e-30))
