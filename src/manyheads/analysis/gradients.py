"""Gradients at the heads' outputs, which never touch the weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from manyheads.evaluation.task import Task
from manyheads.models.batch import Batch
from manyheads.models.hooks.sites import add_hook
from manyheads.models.layers import Layer
from manyheads.models.model import require_finite


def head_gradients(
    task: Task, batch: Batch, at_outputs: Callable[[Tensor], Tensor], layers: Sequence[Layer] | None = None
) -> tuple[dict[Layer, tuple[Tensor, Tensor]], int]:
    """Each layer's `z` and the gradient there, as [batch, query, heads, d_head]; and the number of predictions.

    `at_outputs` gives the loss's gradient at the model's outputs. Padding has no gradient.
    """
    seen: dict[Layer, Tensor] = {}

    def keep(layer: Layer, z: Tensor) -> Tensor:
        seen[layer] = z if z.requires_grad else z.detach().requires_grad_()
        return seen[layer]

    with torch.enable_grad(), add_hook(task.hooked.layers if layers is None else layers, "z", keep):
        outputs = task.outputs(batch)
    seed = at_outputs(outputs.detach())
    gradients = torch.autograd.grad(outputs, list(seen.values()), seed, materialize_grads=True)
    for gradient in gradients:
        require_finite(gradient, "gradients")
    pairs = zip(seen.items(), gradients, strict=True)
    return {layer: (z.detach().float(), gradient.float()) for (layer, z), gradient in pairs}, len(outputs)
