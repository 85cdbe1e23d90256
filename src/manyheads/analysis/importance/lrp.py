"""Each head's relevance to the top logit (Voita et al. 2019), under the rules of `models.hooks.relevance`."""

import torch
from torch import Tensor

from manyheads.analysis.gradients import head_gradients
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.reduction import by_head
from manyheads.compute.distributed import all_sum, shard
from manyheads.evaluation.distributions import Categorical
from manyheads.heads import HeadId
from manyheads.models.hooks.relevance import propagating_relevance
from manyheads.progress import track


def lrp(ranker: Ranker) -> dict[HeadId, float]:
    """The absolute relevance of the head's output at each token, in logits a prediction."""
    task = ranker.task
    totals = {layer: torch.zeros(len(layer.head_ids)).double() for layer in task.hooked.live_layers}
    start = _top_logit if isinstance(task.distribution, Categorical) else torch.ones_like
    predictions = 0
    with propagating_relevance(task.hooked):
        for batch in track(shard(ranker.batches).values(), "Relevance"):
            found, count = head_gradients(task, batch, start)
            predictions += count
            for layer, (z, gradient) in found.items():
                totals[layer] += (z * gradient).sum(-1).abs().sum((0, 1)).cpu()
    predictions = all_sum(predictions)
    return by_head({layer: all_sum(total) / predictions for layer, total in totals.items()})


def _top_logit(outputs: Tensor) -> Tensor:
    # Less the mean logit, which no prediction depends on, and which is about -100 in some models.
    gradient = torch.full_like(outputs, -1 / outputs.shape[1])
    return gradient.scatter_add_(1, outputs.argmax(-1, keepdim=True), torch.ones_like(outputs[:, :1]))
