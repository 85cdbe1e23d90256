"""Why did this head look there? One score, split among all that wrote its query, and among all that wrote its key.

A score is linear in the query's stream while the key is held, and in the key's while the query is held. So each side
alone adds up to the whole score.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.explaining.parts import Part, Tally
from manyheads.analysis.explaining.recording import Recording
from manyheads.analysis.explaining.steps import BIAS, ROUNDING, Attention, Step, Written, trace_back
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import query_key_norms
from manyheads.models.weights.views import read_weights

QUERY, KEY = 0, 1


class Look(NamedTuple):
    """A head's look from one position to another."""

    head: str
    query: int
    key: int


@dataclass(frozen=True, eq=False)
class Score:
    head: str
    query: int
    key: int
    score: float  # what enters the softmax
    attention: float  # what comes out of it
    query_parts: list[Part] = field(repr=False)
    key_parts: list[Part] = field(repr=False)
    # The softmax ignores whatever raises all keys alike. These are the score and its parts, less their means over
    # the other keys. Where there is no other key, they are None.
    contrast: float | None = field(default=None, repr=False)
    query_contrast: list[Part] | None = field(default=None, repr=False)
    key_contrast: list[Part] | None = field(default=None, repr=False)


@dataclass
class Side:
    """The queries' or the keys' side of some scores. Its tensors are [looks, nodes]."""

    tally: Tally
    sources: Tensor  # of a head: the token that gave most of its effect, or -1
    attention: Tensor  # the head's, to that token

    def add(self, looks: Tensor, written: Written) -> None:
        self.tally.add(looks, written)
        if written.by_source is not None and written.pattern is not None:
            largest = (written.by_source * written.effects.sign()[..., None]).max(-1)
            columns = self.tally.columns(written)
            self.sources[looks, columns] = largest.indices.where(largest.values > 0, -1).cpu()
            self.attention[looks, columns] = written.pattern.gather(-1, largest.indices[..., None])[
                ..., 0
            ].cpu()


@dataclass(frozen=True)
class Splits:
    """Several scores, which are split in one walk down each stream."""

    looks: Sequence[Look]
    scores: list[Tensor]  # each look's row of scores, and of attention, over all keys
    patterns: list[Tensor]
    sides: tuple[Side, Side]

    def first_against_others(self) -> Score:
        """The first look's score. The other looks are of the same head and query, and serve as its contrast."""
        head, query, key = self.looks[0]
        row = self.scores[0]
        query_parts, key_parts = (side.tally.parts(0) for side in self.sides)
        score = Score(head, query, key, row[key].item(), self.patterns[0][key].item(), query_parts, key_parts)
        if len(self.looks) == 1:
            return score
        contrast = row[key] - row[[look.key for look in self.looks[1:]]].mean()
        query_parts, key_parts = (side.tally.first_less_others().parts(0) for side in self.sides)
        return replace(score, contrast=contrast.item(), query_contrast=query_parts, key_contrast=key_parts)


class Scores:
    """Splits any score of a recorded pass, without running the model again."""

    def __init__(self, hooked: HookedModel, recorded: Recording) -> None:
        self._hooked = hooked
        self._recorded = recorded
        self.nodes = recorded.nodes()
        self.heads = {
            str(head): (attention, index)
            for layer, attention in recorded.attention.items()
            for index, head in enumerate(layer.heads)
        }

    @cached_property
    def _steps(self) -> dict[bool, list[Step]]:
        return {
            stream: [step.with_value_bias_apart() if isinstance(step, Attention) else step for step in steps]
            for stream, steps in self._recorded.steps.items()
        }

    def split(self, looks: Sequence[Look]) -> Splits:
        count = len(looks)
        sides = self._empty_side(count), self._empty_side(count)
        scores, patterns = [torch.empty(0)] * count, [torch.empty(0)] * count
        by_layer = defaultdict(list)
        for number, look in enumerate(looks):
            by_layer[self.heads[look.head][0].layer].append(number)
        readers = defaultdict(list)  # by side and stream
        for layer, numbers in by_layer.items():
            attention = self._recorded.attention[layer]
            heads = torch.tensor([self.heads[looks[number].head][1] for number in numbers])
            at = torch.tensor([looks[number][1:] for number in numbers]).T
            rows, chosen = torch.arange(len(numbers)), torch.tensor(numbers)
            own_scores = attention.scores(at[QUERY])[rows, heads].cpu()
            own_patterns = attention.pattern(at[QUERY])[rows, heads].cpu()
            for row, number in enumerate(numbers):
                scores[number], patterns[number] = own_scores[row], own_patterns[row]
            for side, (directions, biases) in enumerate(_directions(attention, heads, at)):
                if side == KEY and layer.stack == "cross":
                    stream, depth = False, len(self._steps[False])
                else:
                    stream, depth = layer.in_decoder, attention.depth
                    directions, from_norm = attention.before.back(directions, at[side])
                    biases += from_norm
                for written in biases:
                    sides[side].add(chosen, written)
                readers[side, stream].append(
                    (chosen, directions.to(self._hooked.device), at[side], torch.full_like(chosen, depth))
                )
        for (side, stream), groups in readers.items():
            chosen, directions, positions, depths = map(torch.cat, zip(*groups, strict=True))
            for reached, written in trace_back(self._steps[stream], directions, positions, depths):
                sides[side].add(chosen[reached], written)
        totals = torch.stack([row[look.key] for row, look in zip(scores, looks, strict=True)])
        for each in sides:
            each.tally.require_total(totals, self._hooked, self._recorded.end.dtype, "the score")
        return Splits(looks, scores, patterns, sides)

    def _empty_side(self, looks: int) -> Side:
        shape = looks, len(self.nodes)
        return Side(Tally.empty(self.nodes, looks), torch.full(shape, -1), torch.zeros(shape))


def _directions(attention: Attention, heads: Tensor, at: Tensor) -> list[tuple[Tensor, list[Written]]]:
    """For the queries and for the keys: the directions that read the layer's input, and what its biases give."""
    layer, scoring = attention.layer, attention.scoring
    heads, at = heads.to(layer.device), at.to(layer.device)
    query = attention.query[heads, at[QUERY]].float()
    key = attention.key[heads.new_tensor(attention.group_of_head)[heads], at[KEY]].float()
    rounding = _rounding(attention, heads, at)
    cap = torch.ones_like(rounding)
    if scoring.softcap is not None:
        uncapped = ((query * key).sum(-1, keepdim=True) * scoring.scaling + rounding) / scoring.softcap
        cap = torch.where(uncapped == 0, 1, uncapped.tanh() / uncapped)
    # OPT scales its queries itself, so its attention is told to scale by one.
    scaling = layer.declared(layer.traits.scaling) or layer.d_head**-0.5
    readings = key * cap * scaling, query * cap * scoring.scaling

    weights = read_weights(layer)
    projections = (weights.W_Q, weights.b_Q), (weights.W_K, weights.b_K)
    owners = heads, heads.new_tensor(layer.kv_of_head)[heads]
    rows = torch.arange(len(heads), device=heads.device)
    result = []
    for side, norm in enumerate(query_key_norms(layer)):
        reading, (matrix, bias) = readings[side], projections[side]
        if attention.rotation is not None:
            reading = attention.rotation.at(at[side]).transposed().apply(reading[None])[0]
        if (divisors := attention.qk_divisors[side]) is not None:
            reading = reading / divisors[heads, at[side]]
        # Each look reads one head. With zeros for the others, one product serves all.
        by_head = reading.new_zeros(len(matrix), len(heads), layer.d_head)
        by_head[owners[side], rows] = reading
        by_head = norm.scaled(by_head)
        constant = reading.new_zeros(len(heads))
        if bias is not None:
            constant += torch.einsum("hld,hd->l", by_head, bias)
        if scoring.position_bias is not None:
            constant += scoring.position_bias[0, heads, at[QUERY], at[KEY]]
        written = [Written([BIAS], constant[:, None])]
        if rounding.any():
            written.append(Written([ROUNDING], rounding * cap))
        result.append((torch.einsum("hld,hmd->lm", by_head, matrix), written))
    return result


def _rounding(attention: Attention, heads: Tensor, at: Tensor) -> Float[Tensor, "looks 1"]:
    """Where a head keeps a far key in few bits: how far its score is from that of the exact key, before any cap."""
    if attention.scoring.rounded is None:
        return torch.zeros(len(heads), 1, device=heads.device)
    uncapped = replace(attention.scoring, softcap=None)
    as_read, exact = (
        replace(attention, scoring=scoring).scores(at[QUERY])[range(len(heads)), heads, at[KEY]]
        for scoring in (uncapped, replace(uncapped, rounded=None))
    )
    return (as_read - exact)[:, None]
