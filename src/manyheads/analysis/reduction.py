"""Reduce each layer's patterns to a few numbers a head as they pass, so that no map is kept."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId
from manyheads.models.batch import Batch, Example
from manyheads.models.hooks.sites import add_hook, recording
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel, require_finite
from manyheads.progress import track

Item = TypeVar("Item")
Target = Bool[Tensor, "*#batch #query #key"]


@dataclass(frozen=True)
class Mean:
    """A mean over queries for each head, and what uniform attention would give."""

    by_head: dict[HeadId, float]
    chance: dict[HeadId, float]


@dataclass(frozen=True)
class Term:
    """One batch's contribution to a `Mean`."""

    values: Float[Tensor, "batch heads query"]
    chance: Float[Tensor, "batch query"]
    counted: Bool[Tensor, "batch query"]


class PatternView:
    """One layer's attention on one batch, with the measures that most scores are made of."""

    def __init__(self, layer: Layer, batch: Batch, pattern: Tensor, visible: Tensor) -> None:
        self.layer = layer
        self.batch = batch
        self.pattern = pattern
        self.visible = visible
        self.real = batch.queries(layer)[1]  # the queries that are not padding
        self.start = 1 if layer.in_decoder else 0  # a decoder reads a probe behind its start token
        self.uniform = visible / visible.sum(-1, keepdim=True).clamp(min=1)
        self.largest, self.looked_at = pattern.max(-1)
        queries, keys = pattern.shape[-2:]
        self.query_position = torch.arange(queries, device=self.real.device)[:, None]
        self.key_position = torch.arange(keys, device=self.real.device)[None, :]
        self.offset = self.key_position - self.query_position

    def attention_to(self, target: Target) -> Term:
        """The weight on the target keys, over the queries that can see one."""
        target = target & self.visible
        return self._toward(target, torch.einsum("bhqk,bqk->bhq", self.pattern, target.to(self.pattern)))

    def hits_on(self, target: Target) -> Term:
        """How often the largest weight falls on a target key, over the queries that can see one."""
        target = target & self.visible
        return self._toward(target, target.gather(2, self.looked_at.mT).mT.float())

    def _toward(self, target: Tensor, values: Tensor) -> Term:
        return Term(values, (self.uniform * target).sum(-1), target.any(-1) & self.real)


Reducer = Callable[[PatternView], Iterable[tuple[str, Term]]]


def observe(
    hooked: HookedModel,
    batches: Sequence[Batch],
    description: str,
    look: Callable[[PatternView], None],
    until: nn.Module | None = None,
) -> None:
    """Run the batches, and show each layer's attention to `look`."""
    for batch in track(batches, description):

        def show(layer: Layer, pattern: Tensor, batch: Batch = batch) -> None:
            require_finite(pattern, f"attention weights in {layer.name}")
            look(PatternView(layer, batch, pattern, visible[layer]))

        with recording(hooked.layers, "visible") as visible, add_hook(hooked.layers, "pattern", show):
            hooked.run(batch, until)


def mean_scores(
    hooked: HookedModel,
    batches: Sequence[Batch],
    description: str,
    reduce: Reducer,
    until: nn.Module | None = None,
) -> dict[str, Mean]:
    """Average each named term. A head for which no query counted has no score of that name."""
    totals: dict[tuple[str, Layer], Tensor] = {}

    def add(view: PatternView) -> None:
        for name, term in reduce(view):
            # The heads' sums, then the chance level's, then the count.
            columns = torch.cat([term.values, term.chance[:, None], torch.ones_like(term.chance)[:, None]], 1)
            sums = (columns * term.counted[:, None]).sum((0, 2)).cpu().double()
            totals[name, view.layer] = totals.get((name, view.layer), 0) + sums

    observe(hooked, batches, description, add, until)
    means: dict[str, Mean] = defaultdict(lambda: Mean({}, {}))
    for (name, layer), sums in totals.items():
        if sums[-1] > 0:
            *values, chance = (sums[:-1] / sums[-1]).tolist()
            means[name].by_head.update(zip(layer.heads, values, strict=True))
            means[name].chance.update(dict.fromkeys(layer.heads, chance))
    return means


def require_heads(hooked: HookedModel) -> None:
    if not hooked.heads:
        raise ManyheadsError(f"{hooked.name} has no attention heads left to measure; use the original model")


def batched(
    hooked: HookedModel, items: Iterable[Item], example: Callable[[Item], Example]
) -> dict[Batch, list[Item]]:
    """Batch the items by length, and keep with each batch the items of its rows."""
    ordered = sorted(items, key=lambda item: len(example(item)))
    rest = iter(ordered)
    batches = hooked.batches([example(item) for item in ordered])
    return {batch: list(islice(rest, len(batch.examples))) for batch in batches}


def by_head(values: dict[Layer, Tensor]) -> dict[HeadId, float]:
    """From one number a head in each layer to one flat mapping."""
    return {
        head: value
        for layer, row in values.items()
        for head, value in zip(layer.heads, row.tolist(), strict=True)
    }
