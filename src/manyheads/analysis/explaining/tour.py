"""The scores that a page holds. There are millions, so it takes those to which the largest effects lead."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from manyheads.analysis.explaining.scores import Look, Scores, Side
from manyheads.progress import track

_AT_ONCE = 256
_MOST_NUMBERS = 2**24  # in one layer's patterns for one batch of looks
_RAISING, _LOWERING = 6, 2  # the writers that are listed on each side
_HEADS = 2  # and at least this many heads, so that a path goes on where MLPs lead
_RIVALS = 10
# A writer's claim to a place, against that of the score that it wrote most of.
_ONE_STEP_DOWN = 0.6


@dataclass(frozen=True)
class Writer:
    node: str
    effect: float
    source: int | None  # the token from which a head took most of that
    attention: float


@dataclass(frozen=True)
class Stop:
    """One score, with its largest parts."""

    look: Look
    score: float
    rivals: list[
        tuple[int, float, float]
    ]  # the keys that get most attention, and this one: position, score, attention
    writers: tuple[list[Writer], list[Writer]]  # of the query, and of the key


def take_tour(scores: Scores, starts: Iterable[tuple[float, Look]], most: int) -> list[Stop]:
    """Split up to `most` scores. Each of `starts` has a weight, and hands a part of it down to its writers."""
    waiting = [(-weight, look) for weight, look in starts]
    heapq.heapify(waiting)
    widest = max(attention.query.shape[0] * attention.key.shape[1] for attention, _ in scores.heads.values())
    # Batches are small against the whole, so that a strong path is followed all the way down.
    at_once = max(1, min(_AT_ONCE, most // 12, _MOST_NUMBERS // widest))
    stops: dict[Look, Stop] = {}
    for _ in track(range(most // at_once), "Following the heads"):
        weights: dict[Look, float] = {}
        while waiting and len(weights) < at_once:
            weight, look = heapq.heappop(waiting)
            if look not in stops:
                weights.setdefault(look, weight)
        if not weights:
            break
        splits = scores.split(list(weights))
        by_side = [_writers(side) for side in splits.sides]
        for index, (look, weight) in enumerate(weights.items()):
            row = splits.scores[index]
            writers = by_side[0][index], by_side[1][index]
            stops[look] = Stop(
                look, row[look.key].item(), _rivals(row, splits.patterns[index], look.key), writers
            )
            for position, listed in zip(look[1:], writers, strict=True):
                heads = [
                    (each.node, each.source, abs(each.effect)) for each in listed if each.source is not None
                ]
                for head, source, size in heads:
                    share = size / max(largest for *_, largest in heads)
                    heapq.heappush(waiting, (weight * share * _ONE_STEP_DOWN, Look(head, position, source)))
    return list(stops.values())


def _rivals(scores: Tensor, pattern: Tensor, key: int) -> list[tuple[int, float, float]]:
    top = pattern.topk(min(_RIVALS, len(pattern)))
    keys = list(dict.fromkeys([*top.indices[top.values >= 1e-3].tolist(), key]))
    return list(zip(keys, scores[keys].tolist(), pattern[keys].tolist(), strict=True))


def _writers(side: Side) -> list[list[Writer]]:
    """For each look, those that raise its score most, and then those that lower it most."""
    effects = side.tally.effects
    order = effects.argsort(dim=1, descending=True)
    heads = effects.where(side.sources >= 0, -torch.inf).argsort(dim=1, descending=True)
    listed = torch.cat([order[:, :_RAISING], heads[:, :_HEADS], order[:, -_LOWERING:]], 1)
    columns = (each.gather(1, listed).tolist() for each in (effects, side.sources, side.attention))
    by_look = []
    for row in zip(listed.tolist(), *columns, strict=True):
        writers = dict.fromkeys(
            Writer(side.tally.nodes[node], effect, None if source < 0 else source, attention)
            for node, effect, source, attention in zip(*row, strict=True)
            if effect
        )
        by_look.append(sorted(writers, key=lambda writer: -writer.effect))
    return by_look
