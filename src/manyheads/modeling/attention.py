"""Attention in plain torch, for heads that keep only a part of the context exactly.

A query reads the first tokens and its window exactly, and the far past from its rounded form or not at all, in one
softmax. So the model is one function of the text, however that is cut into forward passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from .cache import HeadGroup, WindowedCacheLayer, ranks_at
from .keeps import FIRST_TOKENS, Keep
from .packing import packing
from .rounding import Places, Rounding, noise_gain, take

# A long prompt's queries attend in blocks, so that a window skips most keys and few scores are held at once.
_BLOCK_QUERIES = 256
_FEWEST_QUERIES = 16
_BLOCK_SCORES = 2**21
_MANY_QUERIES = 24
_MORE_NUMBERS = 8  # fused attention wants a multiple of this, and the same for keys and values
_NEVER = 2**30  # a rank that no token has


@dataclass(frozen=True)
class Softmax:
    """All that a family does between the product of query and key, and the pattern."""

    scaling: float
    softcap: float | None = None
    sinks: Tensor | None = None  # a learned logit for each head
    dropout: float = 0.0

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None

    def pattern(self, scores: Tensor, visible: Tensor) -> Tensor:
        """From scaled scores of [batch, *heads, query, key], which it may overwrite."""
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        # Not minus infinity, since a row of left padding sees no key at all.
        scores = scores.masked_fill_(~visible, torch.finfo(scores.dtype).min)
        if self.sinks is None:
            pattern = scores.softmax(-1)
        else:
            sinks = self.sinks.to(scores).view(*scores.shape[1:-2], 1, 1).expand(*scores.shape[:-1], 1)
            pattern = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return dropout(pattern, self.dropout) if self.dropout else pattern


@dataclass(frozen=True)
class FarPast:
    """One group's rounded tokens, unpacked for one forward pass. Tensors are [batch, kv_heads, numbers, tokens]."""

    rounding: Rounding
    places: Places
    keys: Tensor
    variance: Tensor
    values: Tensor

    def until(self, end: int) -> "FarPast":
        if end == self.places.end:
            return self
        own = slice(end - self.places.start)
        places = self.places.between(self.places.start, end)
        return FarPast(
            self.rounding, places, self.keys[..., own], self.variance[..., own], self.values[..., own]
        )

    def restored(self) -> tuple[Tensor, Tensor]:
        """The keys, each followed by its variance, and the values, as [batch, kv_heads, tokens, numbers]."""
        keys = torch.cat([self.rounding.keys(self.keys, self.places), self.variance.mT], -1)
        return pad(keys, (0, _MORE_NUMBERS - 1)), pad(
            self.rounding.values(self.values.mT), (0, _MORE_NUMBERS)
        )


@dataclass(frozen=True)
class _Block:
    """Some queries of one group, from the column `start` to `end`, and all that they may read."""

    group: HeadGroup
    start: int
    end: int
    query: Tensor
    keys: Tensor
    values: Tensor
    columns: Tensor  # of the keys and values
    far: FarPast | None
    softmax: Softmax


@dataclass
class WindowedPass:
    """One forward pass through one layer. Queries, keys and values are those of the new tokens alone."""

    cached: WindowedCacheLayer
    kv_of_head: Sequence[int]
    rounding: Rounding | None
    allowed: Tensor | None  # [batch, query, column]: the model's own mask, or None if that is just causal
    start: int  # the column of the first new token

    @classmethod
    def begin(
        cls,
        cached: WindowedCacheLayer,
        kv_of_head: Sequence[int],
        rounding: Rounding | None,
        key: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
    ) -> "WindowedPass":
        start = cached.get_seq_length()
        allowed = None
        if mask is not None:
            if mask.ndim != 4 or mask.shape[1] != 1:
                raise ValueError(
                    "windows need one attention mask for all heads; load with attn_implementation='sdpa'"
                )
            allowed = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] > torch.finfo(mask.dtype).min / 2
            # A sliding layer's mask may leave out the columns that have left its window.
            if missing := start + key.shape[2] - allowed.shape[2]:
                allowed = pad(allowed, (missing, 0))
            allowed = allowed.expand(len(key), -1, -1)
        turns = rounding is not None and len(rounding.frequencies) > 0
        cached.advance(
            key, allowed, positions if turns and positions is not None and positions.ndim == 2 else None
        )
        return cls(cached, kv_of_head, rounding, allowed, start)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        """The heads' outputs, as [batch, heads, query, d_head]. No whole pattern is formed."""
        groups = self.cached.groups
        layouts, order = _layout(tuple(self.kv_of_head), tuple(tuple(group.kv_heads) for group in groups))
        outputs = []
        for group, heads in zip(groups, layouts, strict=True):
            own = softmax if softmax.sinks is None else replace(softmax, sinks=softmax.sinks[heads])
            new = take(key, group.kv_heads), take(value, group.kv_heads)
            outputs.append(self._attend_group(group, take(query, heads), *new, own))
        return take(torch.cat(outputs, 1), order)

    def _attend_group(
        self, group: HeadGroup, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        places, count = self.cached.places, query.shape[2]
        far = self.far_past(group, key, value)
        # For many queries it pays to turn the far past back, so that fused attention can read it.
        is_fused = softmax.is_plain and (far is None or count > _MANY_QUERIES)
        restored = far.restored() if far is not None and is_fused else None
        size = self._block_size(group, query, is_fused)
        blocks = []
        for start in range(self.start, places.end, size):
            end = min(start + size, places.end)
            queries, *new = (
                tensor.narrow(2, start - self.start, end - start) for tensor in (query, key, value)
            )
            keys, values, columns = group.add_exact(new[0], new[1], places.between(0, end), self.cached.extra)
            block = _Block(group, start, end, queries, keys, values, columns, far and far.until(end), softmax)
            attend = partial(self._attend_fused, restored=restored) if is_fused else self._attend_in_steps
            if size < count and queries.requires_grad:
                # Scores and masks are made again for the backward pass, so that memory grows in line with the text.
                attend = partial(checkpoint, attend, use_reentrant=False)
            blocks.append(attend(block))
        return torch.cat(blocks, 2)

    def _block_size(self, group: HeadGroup, query: Tensor, is_fused: bool) -> int:
        batch, heads, count, _ = query.shape
        if count <= _FEWEST_QUERIES or (is_fused and not group.first):
            return count
        # Tokens of an image see each other both ways, so those cannot be read in blocks.
        if self.allowed is not None and self.allowed[:, :, self.start :].triu(1).any():
            return count
        fitting = _BLOCK_SCORES // (batch * heads * self.cached.places.end)
        return _BLOCK_QUERIES if is_fused else min(max(fitting, _FEWEST_QUERIES), _BLOCK_QUERIES)

    def _attend_fused(self, block: _Block, restored: tuple[Tensor, Tensor] | None) -> Tensor:
        if block.far is None or restored is None:
            is_causal = (
                self.allowed is None
                and not block.group.first
                and (not block.start or block.end == block.start + 1)
            )
            visible = None if is_causal else self._visible(block)
            return _fused(block.query, block.keys, block.values, visible, block.softmax)
        # A score is lowered by its noise through one more number in the query and in the key.
        query = block.query.float() * block.softmax.scaling
        forms = self._from_origin(block, query) @ block.far.rounding.key_inverse.mT
        gain = noise_gain(forms).view(*query.shape[:3], 1)
        query = pad(torch.cat([query, -gain], -1), (0, _MORE_NUMBERS - 1))
        keys, values = (
            torch.cat(
                [pad(exact.float(), (0, _MORE_NUMBERS)), far[:, :, : block.end - block.far.places.start]], 2
            )
            for exact, far in zip((block.keys, block.values), restored, strict=True)
        )
        z = _fused(query, keys, values, self._visible(block), replace(block.softmax, scaling=1.0))
        return z[..., :-_MORE_NUMBERS].to(block.query.dtype)

    def _attend_in_steps(self, block: _Block) -> Tensor:
        far, (batch, kv_heads, exact, _) = block.far, block.keys.shape
        query = block.query.float() * block.softmax.scaling
        scores = query.reshape(batch, kv_heads, -1, query.shape[3]) @ block.keys.float().mT
        if far is not None:
            far_scores = far.rounding.scores(
                self._from_origin(block, query), far.keys, far.variance, far.places
            )
            scores = torch.cat([scores, far_scores], -1)
        by_head = scores.unflatten(2, (-1, query.shape[2]))
        pattern = block.softmax.pattern(by_head, self._visible(block)[:, :, None]).flatten(2, 3)
        z = pattern[..., :exact] @ block.values.float()
        if far is not None:
            z = z + far.rounding.values(pattern[..., exact:] @ far.values.mT)
        return z.view(query.shape).to(block.query.dtype)

    def _from_origin(self, block: _Block, query: Tensor) -> Tensor:
        """The queries that the far past is read with, as [batch, kv_heads, rows, d_head]."""
        assert block.far is not None
        query = block.far.rounding.from_origin(query, self.cached.places.between(block.start, block.end))
        return query.reshape(*block.keys.shape[:2], -1, query.shape[3])

    def _visible(self, block: _Block) -> Tensor:
        """The block's mask over its exact entries, and then over its rounded ones."""
        columns = block.columns
        if block.far is not None:
            far = torch.arange(block.far.places.start, block.end, device=columns.device)
            columns = torch.cat([columns, far.expand(len(columns), -1)], 1)
        visible, is_read = self.reads(block.group, block.start, block.end, columns)
        is_read[..., : block.columns.shape[1]].logical_not_()  # exact entries are read within the window
        return visible & is_read

    def reads(self, group: HeadGroup, start: int, end: int, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Which of `columns` the queries from `start` to `end` may see, and which lie beyond each head's window.

        Both are [batch or 1, kv_heads or 1, query, key].
        """
        places = self.cached.places
        query_ranks = places.between(start, end).all_ranks(columns.device)[:, None, :, None]
        key_ranks = ranks_at(places, columns)[:, None, None]
        if self.allowed is None:
            visible = key_ranks <= query_ranks
        else:
            rows = self.allowed[:, None, start - self.start : end - self.start]
            visible = rows.gather(3, columns.clamp(min=0)[:, None, None].expand(*rows.shape[:3], -1))
        if places.ranks is not None:
            visible = visible & (key_ranks >= 0)
        last_beyond = query_ranks - _windows(group.keeps, columns.device)
        return visible, key_ranks.masked_fill(key_ranks < FIRST_TOKENS, _NEVER) <= last_beyond

    def far_past(self, group: HeadGroup, key: Tensor, value: Tensor) -> FarPast | None:
        """Round and pack the new tokens, and unpack all that they may read."""
        pairs = [keep.bits for keep in group.keeps if keep.bits]
        if not pairs:
            return None
        assert self.rounding is not None
        rounding, places = self.rounding.of(group.kv_heads), self.cached.places
        key_forms = rounding.key_forms(key, places.between(self.start, places.end))
        forms = torch.cat([key_forms, rounding.value_forms(value)], 1).float()
        key_widths, value_widths = zip(*pairs, strict=True)
        bits = packing(key_widths + value_widths, key.shape[3], key.device)
        rounded, variance = bits.unpack(group.add_packed(bits.pack(forms.detach()), self.cached.extra))
        if forms.requires_grad:
            # Gradients pass the rounding as if it were not there.
            rounded = rounded + pad(forms - forms.detach(), (rounded.shape[-1] - forms.shape[-1], 0))
        keys, values = rounded.chunk(2, 1)
        held = places.between(places.end - rounded.shape[-1], places.end)
        return FarPast(rounding, held, keys, variance[:, : len(pairs)], values)


def grouped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    kv_of_head: Sequence[int],
    softmax: Softmax,
) -> Tensor:
    """Fused attention for groups of any sizes, as [batch, heads, query, d_head]."""
    [heads], order = _layout(tuple(kv_of_head), (tuple(range(key.shape[1])),))
    return take(_fused(take(query, heads), key, value, mask, softmax), order)


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, softmax: Softmax) -> Tensor:
    """For equal groups. No mask means a causal one."""
    if query.shape[2] == 1:
        # A group's heads pose as the queries of one head, so that no key or value is copied.
        posing = query.reshape(*key.shape[:2], -1, query.shape[3])
        z = scaled_dot_product_attention(posing, key, value, mask, softmax.dropout, scale=softmax.scaling)
        return z.reshape(query.shape)
    # Each KV head becomes a row of the batch, so that its key, value and mask serve its heads without a copy.
    rows, group = key.shape[:2], query.shape[1] // key.shape[1]
    key, value = (tensor.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for tensor in (key, value))
    if mask is not None and mask.shape[:2] != (1, 1):
        mask = mask.expand(*rows, -1, -1).flatten(0, 1)[:, None]
    grouped = query.reshape(-1, group, *query.shape[2:])
    options: dict[str, Any] = {"is_causal": mask is None, "scale": softmax.scaling}
    return scaled_dot_product_attention(grouped, key, value, mask, softmax.dropout, **options).reshape(
        query.shape
    )


@cache
def _windows(keeps: tuple[Keep, ...], device: torch.device) -> Tensor:
    """As [kv_heads, 1, 1], or as one number where all have the same."""
    windows = [keep.window or _NEVER for keep in keeps]
    return torch.tensor(windows if len(set(windows)) > 1 else windows[:1], device=device)[:, None, None]


@cache
def _layout(
    kv_of_head: tuple[int, ...], groups: tuple[tuple[int, ...], ...]
) -> tuple[list[list[int]], list[int]]:
    """For each group of KV heads, the heads that read them, filled up by repeats so that each has as many; and where
    each head stands in all of those lists."""
    layouts = []
    for kv_heads in groups:
        readers = [[head for head, read in enumerate(kv_of_head) if read == kv_head] for kv_head in kv_heads]
        size = max(map(len, readers))
        layouts.append([head for heads in readers for head in heads + heads[:1] * (size - len(heads))])
    joined = [head for heads in layouts for head in heads]
    return layouts, [joined.index(head) for head in range(len(kv_of_head))]
