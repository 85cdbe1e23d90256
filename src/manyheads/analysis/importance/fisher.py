"""A second-order estimate, from one backward pass, of the divergence that mean-ablating a head would cause."""

from collections.abc import Callable
from functools import partial
from itertools import chain

import torch

from manyheads.analysis.gradients import RecordedPass
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.importance.spot_checks import Reference, SpotChecks, references_of
from manyheads.analysis.importance.squared_effects import SquaredEffects
from manyheads.analysis.reduction import by_head
from manyheads.compute.distributed import all_sum, sharded_batches
from manyheads.heads import HeadId
from manyheads.models.batch import Batch
from manyheads.models.kinds import Kind


def fisher(ranker: Ranker, run: Callable[[Batch], RecordedPass] | None = None) -> dict[HeadId, float]:
    """Half the sum of `(gradient · (z - mean z))²`, in nats a prediction, with labels drawn from the model.

    A causal language model's estimates are then checked by a few real ablations. A caller that measures other things
    in the same forward pass gives its own `run`.
    """
    task = ranker.task
    run = run or partial(RecordedPass, task)
    layers = {layer: SquaredEffects(task, layer, ranker.to_zero) for layer in task.hooked.live_layers}
    checked = task.hooked.kind == Kind.CAUSAL and task.hooked.causal
    references: list[tuple[int, list[Reference]]] = []  # with the number of their batch

    def add(recorded: RecordedPass, generator: torch.Generator) -> int:
        batch = recorded.batch
        if checked:
            references.append((ranker.batches.index(batch), references_of(batch, recorded.outputs)))
        sampled = task.distribution.sampled_gradient(recorded.outputs, generator)
        for layer, (z, gradient) in recorded.gradients(sampled).items():
            layers[layer].add(z, gradient, batch.queries(layer)[1])
        return len(recorded.outputs)

    batches = sharded_batches(ranker.batches, ranker.seed, "Importance")
    predictions = all_sum(sum(add(run(batch), generator) for batch, generator in batches))
    estimates = by_head({layer: squares.total() / (2 * predictions) for layer, squares in layers.items()})
    if not checked:
        return estimates
    passages = list(chain.from_iterable(found for _, found in sorted(all_sum(references))))
    checks = SpotChecks(task, passages, {layer: squares.replacement() for layer, squares in layers.items()})
    at_openings = by_head(
        {layer: all_sum(squares.at_openings) / (2 * predictions) for layer, squares in layers.items()}
    )
    return checks.corrected(estimates, at_openings)
