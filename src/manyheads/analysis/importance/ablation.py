"""The exact divergence from the intact model without one head, or with only one left in its layer."""

from collections.abc import Callable

import torch

from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.sweep import Trial, sweep
from manyheads.compute.distributed import all_sum, shard
from manyheads.evaluation.distributions import Categorical, Outputs, rows_in_cache
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.batch import Batch
from manyheads.models.hooks.sites import ablated
from manyheads.models.layers import Layer


def ablation(ranker: Ranker) -> dict[HeadId, float]:
    """Nats a prediction."""
    return _divergences(ranker, "Ablating", lambda _, head: {head})


def solo(ranker: Ranker) -> dict[HeadId, float]:
    """Nats a prediction, so that a head which suffices for its layer scores low (Michel et al. 2019)."""
    return _divergences(ranker, "Each head alone", lambda layer, head: {*layer.heads} - {head})


def _divergences(
    ranker: Ranker, description: str, removed: Callable[[Layer, HeadId], set[HeadId]]
) -> dict[HeadId, float]:
    task = ranker.task
    means = ranker.replacements()
    predictions = []

    def prepare(batch: Batch) -> Trial:
        reference = task.outputs(batch)
        predictions.append(len(reference))
        divergence = _divergence_from(task, reference)

        def trial(layer: Layer, head: HeadId) -> float:
            with ablated([layer], removed(layer, head), means):
                return divergence(task.outputs(batch))

        return trial

    totals = sweep(task.hooked, list(shard(ranker.batches).values()), description, prepare)
    count = all_sum(sum(predictions))
    # Rounding can leave a head that changes nothing just below zero.
    return {head: max(all_sum(total), 0.0) / count for head, total in totals.items()}


def _divergence_from(task: Task, reference: Outputs) -> Callable[[Outputs], float]:
    if not isinstance(task.distribution, Categorical):
        return lambda outputs: task.distribution.divergence(reference, outputs).sum().item()
    # Over a vocabulary this would cost as much as several blocks, so the reference's half of the work is done
    # once, and the rest in pieces that stay in the processor's cache.
    rows = rows_in_cache(reference)
    expected = [(piece, piece.exp()) for piece in reference.log_softmax(-1).split(rows)]

    def divergence(outputs: Outputs) -> float:
        pieces = zip(outputs.split(rows), expected, strict=True)
        sums = [piece.log_softmax(-1).sub_(logs).mul_(weights).sum() for piece, (logs, weights) in pieces]
        return -torch.stack(sums).sum().item()

    return divergence
