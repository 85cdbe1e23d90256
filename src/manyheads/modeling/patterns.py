"""Windowed attention over whole patterns, which hooks and `output_attentions` ask for."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .attention import Softmax, WindowedPass
from .cache import HeadGroup
from .rope import turned
from .rounding import Places, noise_gain, take


@dataclass(frozen=True)
class RoundedReads:
    """What each head reads in the place of the exact keys and values."""

    far: Tensor  # [batch, heads, query, key]: true where it does
    key: Tensor  # [batch, heads, key, d_head], in float32
    value: Tensor
    variance: Tensor  # [batch, heads, 1, key]
    key_inverse: Tensor  # [batch, heads, d_head, d_head]

    def scores(self, query: Tensor, exact_scores: Tensor) -> Tensor:
        """`query` is scaled already."""
        lowered = noise_gain(query @ self.key_inverse.mT) * self.variance
        return torch.where(self.far, query @ self.key.mT - lowered, exact_scores)

    def z(self, pattern: Tensor, value: Tensor) -> Tensor:
        return pattern.masked_fill(self.far, 0) @ value + (pattern * self.far) @ self.value.to(value.dtype)


def spread_out(
    current: WindowedPass, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor, RoundedReads | None]:
    """Each head's keys and values in every column, what it sees, and what it
    reads rounded. A column that is no longer held exactly shows its rounded form, or zeros."""
    places = current.cached.places
    parts = []
    for group in current.cached.groups:
        new = take(key, group.kv_heads), take(value, group.kv_heads)
        parts.append(_spread_group(current, group, *new, places))
    kv_order = [kv_head for group in current.cached.groups for kv_head in group.kv_heads]
    by_head = [kv_order.index(kv_head) for kv_head in current.kv_of_head]
    key, value, visible, *rounded = (torch.cat(part, 1)[:, by_head] for part in zip(*parts, strict=True))
    return key, value, visible, RoundedReads(*rounded) if rounded[0].any() else None


def whole_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, rounded: RoundedReads | None, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """The heads' outputs and their patterns, from what `spread_out` gives."""
    scaled = query.float() * softmax.scaling
    scores = scaled @ key.float().mT
    if rounded is not None:
        scores = rounded.scores(scaled, scores)
    pattern = softmax.pattern(scores, visible).to(value.dtype)
    return pattern @ value if rounded is None else rounded.z(pattern, value), pattern


def _spread_group(
    current: WindowedPass, group: HeadGroup, key: Tensor, value: Tensor, places: Places
) -> list[Tensor]:
    batch, kv_heads, count, d_head = key.shape
    far = current.far_past(group, key, value)
    rounded_key = rounded_value = key.new_zeros(batch, kv_heads, places.end, d_head, dtype=torch.float32)
    variance = rounded_key[..., :1].mT
    key_inverse = rounded_key.new_zeros(kv_heads, d_head, d_head)
    if far is not None:
        rounded_key = pad(far.rounding.keys(far.keys, far.places), (0, 0, far.places.start, 0))
        rounded_value = pad(far.rounding.values(far.values.mT), (0, 0, far.places.start, 0))
        variance, key_inverse = pad(far.variance, (far.places.start, 0)), far.rounding.key_inverse
    key_inverse = key_inverse.expand(batch, -1, -1, -1)
    if far is not None and places.origins is not None:
        key_inverse = turned(key_inverse, places.origins[:, -1:], far.rounding.frequencies)

    stored = group.counts
    keys, values, columns = group.add_exact(key, value, places, current.cached.extra)
    # Empty slots go to one more column, which is then cut off.
    rows = columns.masked_fill(columns < 0, places.end)[:, None, :, None].expand_as(keys)
    # So do the slots that a head does not store.
    slot = torch.arange(keys.shape[2], device=key.device)
    lacking = (slot >= group.first) & (slot < group.first + max(stored) - slot.new_tensor(stored)[:, None])
    rows = rows.masked_fill(lacking[..., None], places.end)
    key, value = (
        pad(rounded.to(exact.dtype), (0, 0, 0, 1)).scatter(2, rows, exact)[:, :, :-1]
        for rounded, exact in ((rounded_key, keys), (rounded_value, values))
    )
    every_column = torch.arange(places.end, device=key.device)[None]
    visible, beyond = current.reads(group, current.start, places.end, every_column)
    visible = visible & ~beyond if far is None else visible
    visible, beyond = (reads.expand(batch, kv_heads, count, -1) for reads in (visible, visible & beyond))
    return [key, value, visible, beyond, rounded_key, rounded_value, variance, key_inverse]
