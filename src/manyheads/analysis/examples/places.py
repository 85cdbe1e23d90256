"""A place in a text where a head matters: finding the strongest, and writing one out as a passage."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from manyheads.analysis.inspection import Passage
from manyheads.analysis.reduction import PatternView
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.task import Task
from manyheads.models.batch import UNSCORED, Batch, Example
from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.models.layers import Layer

_BEFORE = 8  # tokens shown before the query and its key
_AFTER = 3
_NAMED = 3  # tokens that a head promotes, and as many that it suppresses
_LEAST_GAIN = 0.02  # a named token's probability moves by at least this share of the largest move
_GAP = " … "
_ARROW = " ⇒ "  # from a source to the output


@dataclass(frozen=True)
class Place:
    effect: float
    example: Example
    row: int  # the example's, in its batch
    query: int
    key: int
    attention: float
    promotes: Sequence[int] = ()  # tokens or classes
    suppresses: Sequence[int] = ()

    def with_gains(self, gains: Float[Tensor, " classes"], classes: Tensor | None = None) -> "Place":
        """`gains` are what the head adds to the probabilities of `classes`, or of all classes."""
        floor = _LEAST_GAIN * gains.abs().max()

        def largest(changes: Tensor) -> list[int]:
            values, indices = changes.topk(min(_NAMED, len(changes)))
            return (indices if classes is None else classes[indices])[values > floor].tolist()

        return replace(self, promotes=largest(gains), suppresses=largest(-gains))


class Lookups:
    """Where each query of one batch looks most, in each layer that is added.

    Sinks are set aside: start tokens, separators, and in a causal layer the first token, whatever word it is. A head
    rests its spare attention there, so they say nothing of what it does.
    """

    def __init__(self, batch: Batch, separators: Tensor) -> None:
        self.batch = batch
        self._separators = separators
        self._keys: dict[Layer, Tensor] = {}
        self._weights: dict[Layer, Tensor] = {}
        # [batch, query]: the queries that are not padding, and have more than one key to choose from.
        self.counted: dict[Layer, Tensor] = {}

    def add(self, view: PatternView) -> None:
        layer = view.layer
        keys, _ = self.batch.keys(layer)
        sinks = torch.isin(keys, self._separators.to(keys.device))
        sinks[:, 0] |= layer.causal
        choices = view.visible & ~sinks[:, None]
        weights, looked_at = view.pattern.masked_fill(~choices[:, None], -1).max(-1)
        self._keys[layer] = looked_at.cpu()
        self._weights[layer] = weights.cpu()
        self.counted[layer] = (view.real & (choices.sum(-1) > 1)).cpu()

    def strongest(
        self, layer: Layer, index: int, effects: Float[Tensor, "batch query"], count: int
    ) -> list[Place]:
        """The places of the largest effects of the layer's head at `index`. NaN marks a query without one."""
        counted = self.counted[layer] & ~effects.isnan()
        values, order = effects[counted].topk(min(count, int(counted.sum())))
        places = []
        for effect, (row, query) in zip(values.tolist(), counted.nonzero()[order].tolist(), strict=True):
            key = int(self._keys[layer][row, index, query])
            weight = float(self._weights[layer][row, index, query])
            places.append(Place(effect, self.batch.examples[row], row, query, key, weight))
        return places


def best_of(places: Iterable[Place], count: int) -> list[Place]:
    return nlargest(count, places, key=lambda place: place.effect)


def first_order_effects(z: Tensor, gradient: Tensor, mean: Tensor) -> Float[Tensor, "batch query heads"]:
    """An estimate of how the loss rises when a head's output at one token is replaced by its mean."""
    return (gradient * (mean.to(z) - z)).sum(-1).cpu()


def predicts_at_queries(task: Task, layer: Layer) -> bool:
    """Whether the model's predictions are made at the tokens that attend in this layer."""
    return task.per_token and layer.in_decoder == task.hooked.has_decoder


def predicted_positions(batch: Batch) -> Bool[Tensor, "batch position"]:
    return (batch.mask if batch.targets is None else batch.targets != UNSCORED).cpu()


def output_rows(batch: Batch) -> Int[Tensor, "batch position"]:
    """For each predicted position, its row in the task's outputs."""
    predicted = predicted_positions(batch)
    return predicted.flatten().cumsum(0).view_as(predicted) - 1


class PassageWriter:
    """It decodes each example once, however many heads have a place in it."""

    def __init__(self, tokenizing: Tokenizing) -> None:
        self._tokenizing = tokenizing
        self._task = Task(tokenizing.hooked)
        self._decoded: dict[tuple[int, ...], list[str]] = {}

    def passage(self, layer: Layer, place: Place) -> Passage:
        """The text around the query and its key. In cross-attention those are two texts."""
        example = place.example
        tokens = self._pieces(example.decoder_ids if layer.stack == "dec" else example.ids)
        output_start = None
        if layer.stack == "cross":
            source, [key] = _excerpt(tokens, [place.key])
            output, [query] = _excerpt(self._pieces(example.decoder_ids), [place.query])
            tokens = [*source, _ARROW, *output]
            output_start = len(source) + 1
            query += output_start
        else:
            tokens, [query, key] = _excerpt(tokens, [place.query, place.key])

        answer = None
        if example.targets is not None and predicts_at_queries(self._task, layer):
            answer = example.targets[place.query]
        elif not self._task.per_token:
            answer = example.label
        return Passage(
            tokens,
            query,
            key,
            place.attention,
            place.effect,
            [self._name(output) for output in place.promotes],
            None if answer in (None, UNSCORED) else self._name(answer or 0),
            output_start,
            [self._name(output) for output in place.suppresses],
        )

    def _pieces(self, ids: Sequence[int] | None) -> list[str]:
        key = tuple(ids or ())
        if key not in self._decoded:
            self._decoded[key] = self._tokenizing.pieces(list(key))
        return self._decoded[key]

    def _name(self, output: int) -> str:
        hooked = self._task.hooked
        if hooked.kind not in LANGUAGE_MODELS:
            return hooked.labels.get(output, str(output))
        # Behind another token, so that it keeps its leading space.
        return self._tokenizing.pieces([*self._tokenizing.token_ids("a")[:1], output])[-1]


def _excerpt(tokens: list[str], positions: Sequence[int]) -> tuple[list[str], list[int]]:
    """The tokens from a little before the first of `positions` to a little after the last, and their places there."""
    # A token that is only the start of a character stands for the whole character.
    positions = [next((n for n in range(at, len(tokens)) if tokens[n]), at) for at in positions]
    start = max(0, min(positions) - _BEFORE)
    while start and not tokens[start - 1]:
        start -= 1
    return tokens[start : max(positions) + _AFTER + 1], [at - start for at in positions]


def shortened(passage: Passage) -> Passage:
    """The passage with an ellipsis for the middle of a long stretch between the query and its key."""
    first, last = sorted((passage.query, passage.key))
    start = first + _AFTER + 1
    end = last - _BEFORE
    if end - start < 2 or passage.output_start:
        return passage
    tokens = [*passage.tokens[:start], _GAP, *passage.tokens[end:]]
    moved = last - (end - start - 1)
    if passage.query == last:
        return replace(passage, tokens=tokens, query=moved)
    return replace(passage, tokens=tokens, key=moved)
