"""Each head's relevance to the top logit (Voita et al. 2019), under the rules of `models.relevance`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manyheads.analysis.gradients import head_gradients
from manyheads.analysis.reduction import by_head
from manyheads.models.batch import Batch
from manyheads.models.relevance import propagating_relevance
from manyheads.models.team import dealt, summed
from manyheads.progress import track
from manyheads.shapes.ids import HeadId
from manyheads.tasks.distributions import Categorical
from manyheads.tasks.task import Task


def lrp(task: Task, batches: Sequence[Batch]) -> dict[HeadId, float]:
    """The absolute relevance of the head's output at each token, in logits a prediction."""
    totals = {layer: torch.zeros(len(layer.numbers)).double() for layer in task.subject.live_layers}
    start = _top_logit if isinstance(task.distribution, Categorical) else torch.ones_like
    predictions = 0
    with propagating_relevance(task.subject):
        for batch in track(dealt(batches).values(), "Relevance"):
            found, count = head_gradients(task, batch, start)
            predictions += count
            for layer, (z, gradient) in found.items():
                totals[layer] += (z * gradient).sum(-1).abs().sum((0, 1)).cpu()
    predictions = summed(predictions)
    return by_head({layer: summed(total) / predictions for layer, total in totals.items()})


def _top_logit(outputs: Tensor) -> Tensor:
    # Less the mean logit, which no prediction depends on, and which is about -100 in some models.
    gradient = torch.full_like(outputs, -1 / outputs.shape[1])
    return gradient.scatter_add_(1, outputs.argmax(-1, keepdim=True), torch.ones_like(outputs[:, :1]))
