"""One head's best passages, by running a text of any size with and without the head."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from manyheads.analysis.examples.places import (
    Lookups,
    PassageWriter,
    Place,
    best_of,
    first_order_effects,
    output_rows,
    predicted_positions,
    predicts_at_queries,
)
from manyheads.analysis.gradients import head_gradients, loss_gradient, right_answers
from manyheads.analysis.inspection import Passage
from manyheads.analysis.outputs import head_outputs
from manyheads.analysis.reduction import watching_patterns
from manyheads.analysis.statistics import separator_ids
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.distributions import Categorical, Outputs
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.batch import Batch, Example
from manyheads.models.hooks.replay import Replay, blocks_of
from manyheads.models.hooks.sites import ablated
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer
from manyheads.progress import track


def measured_passages(
    tokenizing: Tokenizing, parts: Iterable[Sequence[Example]], head: HeadId, count: int, seed: int
) -> tuple[list[Passage], int]:
    """The passages where replacing the head by its mean raises the loss most, and the number of tokens read.

    The text comes in parts, of which only one is held at a time. The mean is taken over the first.
    """
    hooked = tokenizing.hooked
    task = Task(hooked)
    layer = next(layer for layer in hooked.layers if head in layer.heads)
    parts_in_batches = (
        hooked.batches(sorted(task.with_targets(part, seed + number), key=len))
        for number, part in enumerate(parts)
    )
    first = next(parts_in_batches)
    means = head_outputs(hooked, first).means
    separators = separator_ids(tokenizing)
    best: list[Place] = []
    tokens = 0
    for batch in track(chain(first, chain.from_iterable(parts_in_batches)), "Reading"):
        best = best_of([*best, *_places(task, Lookups(batch, separators), layer, head, means, count)], count)
        tokens += sum(map(len, batch.examples))
    writer = PassageWriter(tokenizing)
    return [writer.passage(layer, place) for place in best], tokens


def _places(
    task: Task, lookups: Lookups, layer: Layer, head: HeadId, means: dict[Layer, Tensor], count: int
) -> list[Place]:
    batch = lookups.batch
    # The blocks below the head's run once for both passes.
    replay = Replay(task.hooked, batch)
    while replay.depth < blocks_of(task.hooked).index(layer.block):
        replay = replay.advanced()
    with replay.resumed():
        with watching_patterns([layer], batch, lookups.add):
            intact = task.outputs(batch)
        with ablated([layer], [head], means):
            without = task.outputs(batch)
    rises = _loss_rises(task, batch, intact, without)
    index = layer.heads.index(head)

    def with_gains(place: Place, row: int) -> Place:
        return place.with_gains(intact[row].softmax(0) - without[row].softmax(0))

    if predicts_at_queries(task, layer):
        predicted = predicted_positions(batch)
        effects = torch.full(predicted.shape, torch.nan).masked_scatter(predicted, rises)
        rows = output_rows(batch)
        places = lookups.strongest(layer, index, effects, count)
        return [with_gains(place, int(rows[place.row, place.query])) for place in places]

    # The loss belongs to a whole example, so it is shown at the token that the gradient holds most responsible.
    found, _ = head_gradients(task, batch, partial(loss_gradient, task, batch, torch.Generator()), [layer])
    shares = first_order_effects(*found[layer], means[layer])[..., index].abs()
    queries = shares.masked_fill(~lookups.counted[layer], -1).argmax(1, keepdim=True)
    effects = torch.full_like(shares, torch.nan).scatter(1, queries, _by_example(task, batch, rises)[:, None])
    places = lookups.strongest(layer, index, effects, count)
    if task.hooked.kind == Kind.CLASSIFIER:
        return [with_gains(place, place.row) for place in places]
    return places


def _loss_rises(task: Task, batch: Batch, intact: Outputs, without: Outputs) -> Float[Tensor, " predictions"]:
    """Where the outputs are not probabilities, the loss is the divergence from the intact model."""
    if not isinstance(task.distribution, Categorical):
        return task.distribution.divergence(intact, without).cpu()
    loss = partial(cross_entropy, target=right_answers(task, batch, intact), reduction="none")
    return (loss(without) - loss(intact)).cpu()


def _by_example(task: Task, batch: Batch, rises: Float[Tensor, " predictions"]) -> Float[Tensor, " batch"]:
    if not task.per_token:
        return rises.view(len(batch.examples), -1).sum(1)
    counts = predicted_positions(batch).sum(1).tolist()
    return torch.stack([example.sum() for example in rises.split(counts)])
