"""A few passages for every head at once, from the gradient of the loss."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from manyheads.analysis.examples.places import (
    Lookups,
    PassageWriter,
    Place,
    best_of,
    first_order_effects,
    output_rows,
    predicted_positions,
    predicts_at_queries,
    shortened,
)
from manyheads.analysis.gradients import LARGEST_EFFECT, RecordedPass, loss_gradient
from manyheads.analysis.inspection import Passage
from manyheads.analysis.outputs import at_the_unembedding
from manyheads.data.sampling import spread_evenly
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.distributions import Categorical
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.batch import Batch
from manyheads.models.layers import Layer
from manyheads.models.weights.embeddings import has_unembedding, unembedding
from manyheads.models.weights.norms import Streams

_TOKENS = 1024
_PER_HEAD = 3
_CANDIDATES = 32  # promoted and suppressed tokens are sought among this many of the likeliest


class ExampleEstimator:
    """It takes one more backward pass over a sample of the batches that a census runs anyway."""

    def __init__(self, tokenizing: Tokenizing, batches: Sequence[Batch], *, weights_readable: bool) -> None:
        hooked = tokenizing.hooked
        self._tokenizing = tokenizing
        self._task = Task(hooked)
        self._streams = Streams(hooked) if weights_readable and has_unembedding(hooked) else None
        self._best: dict[HeadId, list[Place]] = {head: [] for head in hooked.heads}
        sizes = [sum(map(len, batch.examples)) for batch in batches]
        self.sample = [batches[index] for index in spread_evenly(sizes, _TOKENS)]

    def add(self, recorded: RecordedPass, lookups: Lookups, means: dict[Layer, Tensor]) -> None:
        batch, outputs = recorded.batch, recorded.outputs
        gradients = recorded.gradients(loss_gradient(self._task, batch, torch.Generator(), outputs))
        likeliest = outputs.topk(min(_CANDIDATES, outputs.shape[1]))
        for layer, (z, gradient) in gradients.items():
            effects = first_order_effects(z, gradient, means[layer])
            if isinstance(self._task.distribution, Categorical):
                # A smooth limit, which keeps the order of the places.
                effects = LARGEST_EFFECT * (effects / LARGEST_EFFECT).tanh()
            effects[effects <= 0] = torch.nan
            found = [
                lookups.strongest(layer, index, effects[..., index], _PER_HEAD) for index in range(z.shape[2])
            ]
            if self._streams and predicts_at_queries(self._task, layer):
                found = self._with_gains(
                    self._streams, batch, layer, z - means[layer].to(z), likeliest, found
                )
            for head, places in zip(layer.heads, found, strict=True):
                self._best[head] = best_of([*self._best[head], *places], _PER_HEAD)

    def passages(self) -> dict[HeadId, list[Passage]]:
        """A head has none where replacing it by its mean would raise no loss."""
        writer = PassageWriter(self._tokenizing)
        passages = {}
        for layer in self._task.hooked.layers:
            for head in layer.heads:
                passages[head] = [shortened(writer.passage(layer, place)) for place in self._best[head]]
                if not isinstance(self._task.distribution, Categorical):
                    # A regressor's gradient says where the output moves, but there is no loss to rise.
                    passages[head] = [replace(passage, effect=None) for passage in passages[head]]
        return passages

    def _with_gains(
        self,
        streams: Streams,
        batch: Batch,
        layer: Layer,
        z: Tensor,
        likeliest: tuple[Tensor, Tensor],
        found: list[list[Place]],
    ) -> list[list[Place]]:
        """Add the likely tokens whose probability each head raises and lowers most by the direct path to the logits."""
        hooked = self._task.hooked
        logits, candidates = likeliest
        predicted = predicted_positions(batch)
        rows = output_rows(batch)
        # One product serves the layer: entry n holds each head's output at its nth place.
        there = z.new_zeros(_PER_HEAD, *z.shape[2:])
        for index, places in enumerate(found):
            for rank, place in enumerate(places):
                there[rank, index] = z[place.row, place.query, index]
        arriving = at_the_unembedding(streams, layer, there).to(hooked.device)

        def with_gains(place: Place, written: Tensor) -> Place:
            if not predicted[place.row, place.query]:
                return place
            row = int(rows[place.row, place.query])
            raised = unembedding(hooked, candidates[row].tolist()) @ written
            probabilities = logits[row].softmax(0)
            gains = probabilities * (raised - probabilities @ raised)
            return place.with_gains(gains, candidates[row])

        return [list(map(with_gains, places, arriving[:, index])) for index, places in enumerate(found)]
