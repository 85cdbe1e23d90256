"""One layer's cache, in which each KV head holds only what it keeps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .keeps import FIRST_TOKENS, SPARE_TOKENS, Keep
from .rounding import Places

_DRAFT_TOKENS = 256  # held beyond the spare ones while assisted decoding may take its guesses back
_NO_LIMIT = 2**62


class HeadGroup:
    """The KV heads of a layer that keep the same, and their entries. Nothing is ever changed in place."""

    def __init__(self, keep: Keep, kv_heads: list[int], sliding_window: int | None) -> None:
        self.keep = keep
        self.kv_heads = kv_heads
        self.sliding_window = sliding_window
        self.capacity = keep.exact_tokens(_NO_LIMIT, sliding_window)
        # Where all that the layer can see fits, the slots simply hold the latest columns.
        self.first = FIRST_TOKENS if self.capacity < (sliding_window or _NO_LIMIT) else 0
        self.held: dict[str, Tensor] = {}
        # "keys", "values": the exact ones in order, as [batch, kv_heads, slots, d_head]
        # "columns": those of the slots, as [batch, slots], where rows differ. An empty slot has -1
        # "packed_keys", "packed_values": the latest columns, as [batch, kv_heads, bytes, tokens]

    def add_exact(
        self, key: Tensor, value: Tensor, places: Places, extra: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take in the last tokens of `places`. Gives the keys and values that they may read, and their columns."""
        start = places.end - key.shape[2]
        columns = torch.arange(start, places.end, device=key.device)[None]
        if "keys" in self.held:
            earlier = self._columns(start)
            columns = torch.cat([earlier, columns.expand(len(earlier), -1)], 1)
            key = torch.cat([self.held["keys"], key], 2)
            value = torch.cat([self.held["values"], value], 2)
        else:
            # A view would keep the whole projection alive.
            key, value = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (key, value))
        self._hold(key, value, columns, places, self.capacity + extra)
        return key, value, columns

    def add_packed(self, name: str, packed: Tensor, extra: int) -> Tensor:
        """Take in new tokens' bytes. Gives all that they may read, which ends with their own."""
        if name in self.held:
            packed = torch.cat([self.held[name], packed], -1)
        self.held[name] = _latest(packed, (self.sliding_window or _NO_LIMIT) + extra)
        return packed

    def can_crop(self, places: Places, count: int) -> bool:
        """Whether it holds all that the token after `places` will read, once the last `count` are gone."""
        columns = self._columns(places.end + count)
        ranks = places.all_ranks(columns.device)
        column = torch.arange(places.end, device=columns.device)
        seen = (column > places.end - (self.sliding_window or _NO_LIMIT)) & _in_last_document(ranks, column)
        recent = (ranks >= 0).flip(1).cumsum(1).flip(1) < (self.keep.window or _NO_LIMIT)
        needed = seen & (recent | (ranks < FIRST_TOKENS))
        staying = (columns >= 0) & (columns < places.end)
        held = needed.expand(max(len(needed), len(columns)), -1)
        index = columns.clamp(0, places.end - 1).expand(len(held), -1)
        has_exact = ((held.gather(1, index) & staying).sum(1) == held.sum(1)).all()
        far = min(places.end, (self.sliding_window or _NO_LIMIT) - 1)
        return bool(has_exact) and (not self.keep.bits or self.held["packed_keys"].shape[-1] - count >= far)

    def crop(self, places: Places, count: int) -> None:
        """`places` are the tokens that stay."""
        keys, values, columns = self.held["keys"], self.held["values"], self._columns(places.end + count)
        if "columns" in self.held:
            columns = columns.masked_fill(columns >= places.end, -1)
        else:
            staying = int((columns < places.end).sum())
            keys, values, columns = keys[:, :, :staying], values[:, :, :staying], columns[:, :staying]
        self._hold(keys, values, columns, places, self.capacity)
        for name in self.held.keys() & {"packed_keys", "packed_values"}:
            packed = self.held[name]
            self.held[name] = _latest(
                packed[..., : packed.shape[-1] - count], self.sliding_window or _NO_LIMIT
            )

    def _columns(self, length: int) -> Tensor:
        if "columns" in self.held:
            return self.held["columns"]
        keys = self.held["keys"]
        columns = torch.arange(length - keys.shape[2], length, device=keys.device)
        columns[: self.first] -= length - keys.shape[2]
        return columns[None]

    def _hold(self, keys: Tensor, values: Tensor, columns: Tensor, places: Places, capacity: int) -> None:
        exact = {"keys": keys, "values": values}
        slots = keys.shape[2]
        if places.ranks is not None and self.first:
            # Padding and earlier documents go first, then the oldest token, and a first token never.
            columns = columns.expand(len(keys), -1)
            ranks = ranks_at(places, columns)
            worth = torch.where(ranks < self.first, _NO_LIMIT, columns)
            worth = worth.masked_fill(~_in_last_document(ranks, columns), -1)
            chosen = worth.topk(min(slots, capacity)).indices.sort().values
            exact = {name: held.take_along_dim(chosen[:, None, :, None], 2) for name, held in exact.items()}
            exact["columns"] = columns.gather(1, chosen)
        elif slots > capacity:
            recent = slots - capacity + self.first
            exact = {
                name: torch.cat([held[:, :, : self.first], held[:, :, recent:]], 2)
                for name, held in exact.items()
            }
        self.held = self.held | exact


class WindowedCacheLayer(DynamicLayer):
    def __init__(self, keeps: Sequence[Keep], sliding_window: int | None) -> None:
        """`sliding_window` is the stock layer's own, which no head sees beyond."""
        self.is_initialized = True
        self.record_past = False  # transformers sets this while it may take tokens back
        self.places = Places(0, 0)  # of all tokens so far
        self.groups = [
            HeadGroup(keep, [kv_head for kv_head, own in enumerate(keeps) if own == keep], sliding_window)
            for keep in dict.fromkeys(keeps)
        ]

    @classmethod
    def within(cls, cache: Any, index: int, keeps: Sequence[Keep], sliding_window: int | None) -> Any:
        """A layer's part of `cache`. It takes the place of the empty one that the model or the user made."""
        if cache is None:
            return cls(keeps, sliding_window)
        while len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
        layer = cache.layers[index]
        if hasattr(layer, "groups"):  # not by its class, since each checkpoint brings its own copy of that
            held = {kv_head: vars(group.keep) for group in layer.groups for kv_head in group.kv_heads}
            if held != dict(enumerate(map(vars, keeps))):
                raise ValueError(
                    "this cache was filled by a model with other windows; start from an empty one"
                )
            return layer
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or cache.offloading:
            raise ValueError(
                "a static, quantized or offloaded cache has no window for each head; use the default DynamicCache"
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
            group.held = {}

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError("crop takes a negative number: minus the tokens to remove")
        count = -int(tokens_to_remove)
        if count >= self.places.end:
            self.reset()
            return
        staying = self.places.between(0, self.places.end - count)
        if not all(group.can_crop(staying, count) for group in self.groups):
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
            batch = len(self.groups[0].held["keys"])
            self.batch_select_indices(torch.arange(batch).repeat_interleave(repeats))


def ranks_at(places: Places, columns: Tensor) -> Tensor:
    """The ranks of the tokens in these columns. An empty slot counts as padding."""
    if places.ranks is None:
        return columns
    columns = columns.expand(len(places.ranks), -1)
    return places.ranks.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, -1)


def _in_last_document(ranks: Tensor, columns: Tensor) -> Tensor:
    beginning = torch.where(ranks == 0, columns, 0).amax(1, keepdim=True)
    return (ranks >= 0) & (columns >= beginning)


def _next_rank(ranks: Tensor) -> Tensor | int:
    if not ranks.shape[1]:
        return 0
    last_real = (ranks >= 0).cumsum(1).argmax(1, keepdim=True)
    return ranks.gather(1, last_real) + 1


def _latest(packed: Tensor, tokens: int) -> Tensor:
    # The copy frees what is dropped. A slice would keep it alive.
    return packed if packed.shape[-1] <= tokens else packed[..., -tokens:].clone()
