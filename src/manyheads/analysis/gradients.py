"""Gradients at the heads' outputs, which never touch the weights."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.evaluation.distributions import Categorical, Outputs
from manyheads.evaluation.task import Task
from manyheads.models.batch import UNSCORED, Batch
from manyheads.models.hooks.sites import add_hook
from manyheads.models.layers import Layer
from manyheads.models.model import require_finite

# A gradient holds for small changes only. Near a threshold, such as that at which a token becomes an attention sink,
# it can promise a hundred nats for a change that costs two. So no token's effect is believed beyond this many nats.
LARGEST_EFFECT = 4.0


class RecordedPass:
    """A forward pass that keeps each layer's `z`, so that the gradient of any loss can be taken there."""

    def __init__(self, task: Task, batch: Batch, layers: Sequence[Layer] | None = None) -> None:
        self.batch = batch
        seen: dict[Layer, Tensor] = {}

        def keep(layer: Layer, z: Tensor) -> Tensor:
            seen[layer] = z if z.requires_grad else z.detach().requires_grad_()
            return seen[layer]

        with torch.enable_grad(), add_hook(task.hooked.layers if layers is None else layers, "z", keep):
            self._outputs = task.outputs(batch)
        self._z = seen
        self.outputs = self._outputs.detach()

    def gradients(self, at_outputs: Outputs) -> dict[Layer, tuple[Tensor, Tensor]]:
        """Each layer's `z` and the gradient there, as [batch, query, heads, d_head]. Padding has no gradient."""
        gradients = torch.autograd.grad(
            self._outputs, list(self._z.values()), at_outputs, retain_graph=True, materialize_grads=True
        )
        found = {}
        for (layer, z), gradient in zip(self._z.items(), gradients, strict=True):
            require_finite(gradient, "gradients")
            found[layer] = z.detach().float(), gradient.float()
        return found


def head_gradients(
    task: Task, batch: Batch, at_outputs: Callable[[Tensor], Tensor], layers: Sequence[Layer] | None = None
) -> tuple[dict[Layer, tuple[Tensor, Tensor]], int]:
    """The gradients of one loss, whose own gradient `at_outputs` gives; and the number of predictions."""
    recorded = RecordedPass(task, batch, layers)
    return recorded.gradients(at_outputs(recorded.outputs)), len(recorded.outputs)


def believable_share(
    z: Float[Tensor, "*tokens heads d_head"],
    gradient: Float[Tensor, "*tokens heads d_head"],
    replacement: Float[Tensor, "heads d_head"],
    limit: float | Tensor = LARGEST_EFFECT,
) -> Float[Tensor, "*tokens heads"]:
    """The factor on each gradient that holds the effect of replacing `z` within the limit. It is nearly always 1."""
    effects = (gradient * (z - replacement)).sum(-1)
    return (limit / effects.abs()).clamp(max=1)


def right_answers(task: Task, batch: Batch, outputs: Outputs) -> Tensor:
    """For each prediction. The model's own answer stands in for a missing label."""
    own = outputs.argmax(-1)
    labels = task.labels(batch)
    return own if labels is None else torch.where(labels == UNSCORED, own, labels)


def loss_gradient(task: Task, batch: Batch, generator: torch.Generator, outputs: Outputs) -> Outputs:
    """The gradient at the outputs of the loss on the right answers. A regressor has none, so its are drawn."""
    if not isinstance(task.distribution, Categorical):
        return task.distribution.sampled_gradient(outputs, generator)
    answers = right_answers(task, batch, outputs)
    return outputs.softmax(-1).scatter_add_(1, answers[:, None], -torch.ones_like(outputs[:, :1]))
