"""Reduce each layer's patterns to a few numbers a head as they pass, so that no map is kept."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import torch
from jaxtyping import Bool, Float, Int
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
Keys = Int[Tensor, "*#batch query"]  # one key for each query; a position outside the text stands for none


@dataclass(frozen=True)
class Mean:
    """A mean over queries for each head, and what uniform attention would give."""

    by_head: dict[HeadId, float]
    chance: dict[HeadId, float]


@dataclass(frozen=True)
class Term:
    """One batch's contribution to a `Mean`."""

    values: Float[Tensor, "batch heads query"]
    chance: Float[Tensor, "batch #heads query"]  # it differs by head where heads have windows of their own
    counted: Bool[Tensor, "batch query"]


class PatternView:
    """One layer's attention on one batch, with the measures that most scores are made of.

    A query counts if any head of the layer can see its target. A head whose own window hides the target scores 0.
    """

    def __init__(self, layer: Layer, batch: Batch, pattern: Tensor, visible_by_head: Tensor) -> None:
        self.layer = layer
        self.batch = batch
        self.pattern = pattern
        self.visible_by_head = visible_by_head
        self.visible = visible_by_head.any(1)
        self.choices = visible_by_head.sum(-1).clamp(min=1)  # how many keys each query can see
        self.real = batch.queries(layer)[1]  # the queries that are not padding
        self.start = 1 if layer.in_decoder else 0  # a decoder reads a probe behind its start token
        self.largest, self.looked_at = pattern.max(-1)
        queries, keys = pattern.shape[-2:]
        self.query_position = torch.arange(queries, device=self.real.device)[:, None]
        self.key_position = torch.arange(keys, device=self.real.device)[None, :]
        self.offset = self.key_position - self.query_position

    def uniform(self) -> Float[Tensor, "batch #heads query key"]:
        """The pattern of a head that attends evenly to all that it can see."""
        return self.visible_by_head / self.choices[..., None]

    def attention_to(self, target: Target) -> Term:
        """The weight on the target keys, over the queries that can see one."""
        target = target & self.visible
        return self._toward(target, (self.pattern * target[:, None]).sum(-1))

    def hits_on(self, target: Target) -> Term:
        """How often the largest weight falls on a target key, over the queries that can see one."""
        target = target & self.visible
        return self._toward(target, target.gather(2, self.looked_at.mT).mT.float())

    def attention_at(self, keys: Keys) -> Term:
        """`attention_to` where each query has one target key, which is many times faster."""
        index, chance, counted = self._one_key(keys)
        return Term(self.pattern.take_along_dim(index, -1)[..., 0], chance, counted)

    def hits_at(self, keys: Keys) -> Term:
        """The same for `hits_on`."""
        index, chance, counted = self._one_key(keys)
        return Term((self.looked_at == index[..., 0]).float(), chance, counted)

    def _toward(self, target: Tensor, values: Tensor) -> Term:
        chance = (self.visible_by_head & target[:, None]).sum(-1) / self.choices
        return Term(values, chance, target.any(-1) & self.real)

    def _one_key(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        keys = keys.to(self.real.device).expand_as(self.real)
        inside = keys.clamp(0, self.pattern.shape[-1] - 1)
        index = inside[:, None, :, None]
        seen = self.visible_by_head.take_along_dim(index, -1)[..., 0]
        return index, seen / self.choices, (keys == inside) & seen.any(1) & self.real


Reducer = Callable[[PatternView], Iterable[tuple[str, Term]]]
Look = Callable[[PatternView], None]


class MeanScores:
    """The running mean of each named term that `reduce` gives."""

    def __init__(self, reduce: Reducer) -> None:
        self._reduce = reduce
        self._sums: dict[tuple[str, Layer], Tensor] = {}  # each head's score, and its chance level
        self._counts: dict[tuple[str, Layer], int] = defaultdict(int)

    def add(self, view: PatternView) -> None:
        for name, term in self._reduce(view):
            both = torch.stack([term.values, term.chance.expand_as(term.values)])
            sums = (both * term.counted[:, None]).sum((1, 3)).cpu().double()
            self._sums[name, view.layer] = self._sums.get((name, view.layer), 0) + sums
            self._counts[name, view.layer] += int(term.counted.sum())

    def means(self) -> dict[str, Mean]:
        """A head for which no query counted has no score of that name."""
        means: dict[str, Mean] = defaultdict(lambda: Mean({}, {}))
        for (name, layer), count in self._counts.items():
            if count:
                values, chances = (self._sums[name, layer] / count).tolist()
                means[name].by_head.update(zip(layer.heads, values, strict=True))
                means[name].chance.update(zip(layer.heads, chances, strict=True))
        return means


@contextmanager
def watching_patterns(
    layers: Sequence[Layer], batch: Batch, look: Look, *, for_backward: bool = False
) -> Iterator[None]:
    """Show `look` each layer's attention while the model runs on the batch."""

    def show(layer: Layer, pattern: Tensor) -> None:
        require_finite(pattern, f"attention weights in {layer.name}")
        look(PatternView(layer, batch, pattern.detach(), visible.pop(layer)))

    with ExitStack() as hooks:
        visible = hooks.enter_context(recording(layers, "visible_by_head"))
        for layer in layers:
            # Naming the heads forms their patterns beside the fused attention, so a backward pass keeps no map.
            heads = range(len(layer.head_ids)) if for_backward else None
            hooks.enter_context(add_hook([layer], "pattern", show, heads=heads))
        yield


def observe(
    hooked: HookedModel,
    batches: Sequence[Batch],
    description: str,
    look: Look,
    until: nn.Module | None = None,
) -> None:
    """Run the batches, and show each layer's attention to `look`."""
    for batch in track(batches, description):
        with watching_patterns(hooked.layers, batch, look):
            hooked.run(batch, until)


def mean_scores(
    hooked: HookedModel,
    batches: Sequence[Batch],
    description: str,
    reduce: Reducer,
    until: nn.Module | None = None,
) -> dict[str, Mean]:
    scores = MeanScores(reduce)
    observe(hooked, batches, description, scores.add, until)
    return scores.means()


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
