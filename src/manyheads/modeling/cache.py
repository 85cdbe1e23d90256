"""One layer's cache, in which each KV head holds only what it keeps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .keeps import FIRST_TOKENS, SPARE_TOKENS, Keep
from .rounding import Places

_DRAFT_TOKENS = 256  # held beyond the spare ones while assisted decoding may take its guesses back
_NO_LIMIT = 2**62


class HeadGroup:
    """The KV heads of a layer that keep everything, or drop their far past, or round it, and their entries.

    Exact entries are read in slots that all these heads have in common: the first tokens, and then the recent ones
    in order. A head stores only the slots that it keeps, and its window hides the others. Nothing is changed in place.
    """

    def __init__(self, keeps: Sequence[Keep], kv_heads: list[int], sliding_window: int | None) -> None:
        self.keeps = tuple(keeps[kv_head] for kv_head in kv_heads)
        self.kv_heads = kv_heads
        self.reach = sliding_window or _NO_LIMIT
        self.first = FIRST_TOKENS if self.keeps[0].window else 0
        self.capacities = [keep.exact_tokens(_NO_LIMIT, sliding_window) for keep in self.keeps]
        self.counts = (0,) * len(kv_heads)  # of the slots that each head stores
        self.held: dict[str, Tensor] = {}
        # "exact": each head's slots after the last one's, a key beside its value, as [batch, slots, 2 * d_head]
        # "columns": those of the common slots, as [batch, slots], where rows differ. An empty slot has -1
        # "packed": the latest columns, as [batch, bytes, tokens]

    def add_exact(
        self, key: Tensor, value: Tensor, places: Places, extra: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take in the last tokens of `places`. Gives the keys and values that they may read, and their columns."""
        count = key.shape[2]
        entries = torch.cat([key, value], -1)
        columns = torch.arange(places.end - count, places.end, device=key.device)[None]
        if "exact" in self.held:
            earlier = self._columns(places.end - count)
            columns = torch.cat([earlier, columns.expand(len(earlier), -1)], 1)
            entries = torch.cat([self._in_common_slots(), entries], 2)
        limits = (capacity + extra for capacity in self.capacities)
        self._hold(entries, columns, places, tuple(map(min, (held + count for held in self.counts), limits)))
        key, value = entries.chunk(2, -1)
        return key, value, columns

    def add_packed(self, packed: Tensor, extra: int) -> Tensor:
        """Take in new tokens' bytes. Gives all that they may read, which ends with their own."""
        if "packed" in self.held:
            packed = torch.cat([self.held["packed"], packed], -1)
        self.held["packed"] = _latest(packed, self.reach + extra)
        return packed

    def can_crop(self, length: int, count: int) -> bool:
        """Whether it would still hold all that the next token reads, without the last `count` of `length`."""
        if "packed" in self.held and self.held["packed"].shape[-1] < min(length, self.reach - 1 + count):
            return False
        needed = (self.first + min(keep.window or _NO_LIMIT, self.reach) - 1 for keep in self.keeps)
        return all(held >= min(length, own + count) for held, own in zip(self.counts, needed, strict=True))

    def crop(self, places: Places, count: int) -> None:
        """`places` are the tokens that stay."""
        entries, columns = self._in_common_slots(), self._columns(places.end + count)
        if "columns" in self.held:
            columns = columns.masked_fill(columns >= places.end, -1)
        else:
            staying = entries.shape[2] - count
            entries, columns = entries[:, :, :staying], columns[:, :staying]
        self._hold(
            entries, columns, places, tuple(map(min, (held - count for held in self.counts), self.capacities))
        )
        if "packed" in self.held:
            packed = self.held["packed"]
            self.held["packed"] = _latest(packed[..., : packed.shape[-1] - count], self.reach)

    def _in_common_slots(self) -> Tensor:
        exact = self.held["exact"]
        if len(set(self.counts)) > 1:
            exact = exact.index_select(1, _spreading(self.counts, self.first, exact.device))
        return exact.unflatten(1, (len(self.counts), -1))

    def _columns(self, length: int) -> Tensor:
        if "columns" in self.held:
            return self.held["columns"]
        slots = max(self.counts)
        columns = torch.arange(length - slots, length, device=self.held["exact"].device)
        columns[: self.first] -= length - slots
        return columns[None]

    def _hold(self, entries: Tensor, columns: Tensor, places: Places, counts: tuple[int, ...]) -> None:
        slots = entries.shape[2]
        if places.ranks is not None and self.first:
            # Into the order of the slots, with padding and earlier documents between the first and the recent tokens.
            ranks = ranks_at(places, columns)
            beginning = torch.where(ranks == 0, columns, 0).amax(1, keepdim=True)
            columns = torch.where((ranks >= 0) & (columns >= beginning), columns, -1)
            order = torch.where(
                (columns >= 0) & (ranks < self.first), columns - places.end - 1, columns
            ).argsort(1)
            entries = entries.take_along_dim(order[:, None, :, None], 2)
            staying = _staying((max(counts),), slots, self.first, columns.device)
            self.held["columns"] = columns.gather(1, order[:, staying])
        exact = entries.flatten(1, 2)
        if min(counts) < slots:
            exact = exact.index_select(1, _staying(counts, slots, self.first, exact.device))
        self.held["exact"], self.counts = exact, counts


@lru_cache(maxsize=1024)  # once the windows are full, each layer asks for the same at every step
def _staying(counts: tuple[int, ...], slots: int, first: int, device: torch.device) -> Tensor:
    """Of `slots` common ones for each head, those that the heads store."""
    with torch.inference_mode(False):
        parts = []
        for head, count in enumerate(counts):
            own = torch.arange(count, device=device)
            parts.append(head * slots + torch.where(own < first, own, own + slots - count))
        return torch.cat(parts)


@lru_cache(maxsize=1024)
def _spreading(counts: tuple[int, ...], first: int, device: torch.device) -> Tensor:
    """For each head's common slots, the stored one. Where a head stores none, any will do."""
    with torch.inference_mode(False):
        slot = torch.arange(max(counts), device=device)
        own = [torch.where(slot < first, slot, slot - len(slot) + count).clamp(min=0) for count in counts]
        return torch.cat([start + part for start, part in zip(accumulate([0, *counts]), own, strict=False)])


class WindowedCacheLayer(DynamicLayer):
    def __init__(self, keeps: Sequence[Keep], sliding_window: int | None) -> None:
        """`sliding_window` is the stock layer's own, which no head sees beyond."""
        self.is_initialized = True
        self.record_past = False  # transformers sets this while it may take tokens back
        self.places = Places(0, 0)  # of all tokens so far
        kinds = [(keep.window is None, keep.bits is None) for keep in keeps]
        self.groups = [
            HeadGroup(keeps, [kv_head for kv_head, own in enumerate(kinds) if own == kind], sliding_window)
            for kind in dict.fromkeys(kinds)
        ]
        self.keeps = [(keep.window, keep.bits) for keep in keeps]

    @classmethod
    def within(cls, cache: Any, index: int, keeps: Sequence[Keep], sliding_window: int | None) -> Any:
        """A layer's part of `cache`. It takes the place of the empty one that the model or the user made."""
        if cache is None:
            return cls(keeps, sliding_window)
        while len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
        layer = cache.layers[index]
        if hasattr(layer, "groups"):  # not by its class, since each checkpoint brings its own copy of that
            if layer.keeps != [(keep.window, keep.bits) for keep in keeps]:
                raise ValueError(
                    "this cache was filled by a model with other windows; start from an empty one"
                )
            return layer
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or cache.offloading:
            raise ValueError(
                "a quantized or offloaded cache has no window for each head, nor has a static one that another model "
                "filled; use an empty DynamicCache or StaticCache"
            )
        if layer.get_seq_length():
            raise ValueError("this cache was filled by a model without windows; start from an empty one")
        cache.layers[index] = cls(keeps, sliding_window)
        return cache.layers[index]

    @property
    def extra(self) -> int:
        return _DRAFT_TOKENS if self.record_past else 0

    def advance(self, key: Tensor, allowed: Tensor | None, positions: Tensor | None) -> Places:
        """Place the tokens of a forward pass. `allowed` is the model's own mask, as [batch, query, column].

        Padding is hidden from itself, and a document begins with a token that sees no earlier one.
        """
        batch, _, count, _ = key.shape
        old, device = self.places, key.device
        start, end = old.end, old.end + count
        if allowed is None and start and old.ranks is None and old.origins is None:
            self.places = Places(0, end)
            return self.places
        column = torch.arange(start, end, device=device).expand(batch, -1)
        real = torch.ones_like(column, dtype=torch.bool) if allowed is None else allowed.diagonal(start, 1, 2)
        begins = column == 0 if allowed is None else real & (allowed.byte().argmax(2) == column)

        earlier = old.all_ranks(device).expand(batch, -1)
        counted = real.cumsum(1) - 1 + _next_rank(earlier)
        ranks = counted - torch.where(begins, counted, 0).cummax(1).values
        ranks = torch.cat([earlier, ranks.masked_fill(~real, -1)], 1).int()

        origins = column.new_zeros(batch, start) if old.origins is None else old.origins
        ongoing = origins[:, -1:] if start else column.new_zeros(batch, 1)
        if positions is None:
            new = ongoing.expand(-1, count)
        else:
            beginning = torch.where(begins, column - start, -1).cummax(1).values
            new = positions.to(device).expand(batch, -1).gather(1, beginning.clamp(min=0))
            new = torch.where(beginning < 0, ongoing, new)
        origins = torch.cat([origins, new], 1).int()

        is_plain = old.ranks is None and torch.equal(ranks[:, start:], column.int())
        self.places = Places(0, end, None if is_plain else ranks, origins if origins.any() else None)
        return self.places

    @property
    def keys(self) -> Any:
        raise ValueError(
            "each head of a windowed cache holds other tokens, so it has no plain keys and values; copy it with "
            "copy.deepcopy"
        )

    values = keys

    def update(self, *_: Any, **__: Any) -> Any:
        raise ValueError("this cache holds windows, and serves only the model that filled it")

    def get_seq_length(self) -> int:
        return self.places.end

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self.places = Places(0, 0)
        for group in self.groups:
            group.held, group.counts = {}, (0,) * len(group.counts)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError("crop takes a negative number: minus the tokens to remove")
        count = -int(tokens_to_remove)
        if count >= self.places.end:
            self.reset()
            return
        staying = self.places.between(0, self.places.end - count)
        if not all(group.can_crop(self.places.end, count) for group in self.groups):
            raise ValueError(
                f"cannot crop {count} tokens, since a windowed cache holds at most {SPARE_TOKENS} exact tokens beyond "
                "its windows, and none beyond the model's own sliding window. Keep a copy.deepcopy of the prefix"
            )
        for group in self.groups:
            group.crop(staying, count)
        self.places = staying

    def batch_select_indices(self, indices: Tensor) -> None:
        def rows(tensor: Any) -> Any:
            return None if tensor is None else tensor[torch.as_tensor(indices, device=tensor.device)]

        self.places = replace(self.places, ranks=rows(self.places.ranks), origins=rows(self.places.origins))
        for group in self.groups:
            group.held = {name: rows(tensor) for name, tensor in group.held.items()}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.places.end:
            batch = len(self.groups[0].held["exact"])
            self.batch_select_indices(torch.arange(batch).repeat_interleave(repeats))


def ranks_at(places: Places, columns: Tensor) -> Tensor:
    """The ranks of the tokens in these columns. An empty slot counts as padding."""
    if places.ranks is None:
        return columns
    columns = columns.expand(len(places.ranks), -1)
    return places.ranks.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, -1)


def _next_rank(ranks: Tensor) -> Tensor | int:
    if not ranks.shape[1]:
        return 0
    last_real = (ranks >= 0).cumsum(1).argmax(1, keepdim=True)
    return ranks.gather(1, last_real) + 1


def _latest(packed: Tensor, tokens: int) -> Tensor:
    # The copy frees what is dropped. A slice would keep it alive.
    return packed if packed.shape[-1] <= tokens else packed[..., -tokens:].clone()
