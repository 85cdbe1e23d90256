"""The form in which a head's keys and values are rounded, and how a query reads them in that form.

A key loses its head's mean, which turns with RoPE and is often most of its length. A matrix then spreads the rest
evenly over its numbers, stretched in the directions that queries look in. A value is only rotated and scaled. The
inverses act on the query and on the head's output, so the cache is never turned back.

A token's rounded form depends on that token and its position alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache, lru_cache
from math import pi

import torch
from torch import Tensor, nn

from .rope import turned


@dataclass(frozen=True)
class Places:
    """Where tokens stand in their documents. Tensors are [batch, tokens], and None stands for the plainest case."""

    start: int  # the first one's column in the batch. Columns count padding too
    end: int
    ranks: Tensor | None = (
        None  # the real tokens before each in its document, or -1 for padding. None: its column
    )
    origins: Tensor | None = None  # the position id of each one's first token. None: 0

    def between(self, start: int, end: int) -> "Places":
        if (start, end) == (self.start, self.end):
            return self
        own = slice(start - self.start, end - self.start)
        ranks, origins = (None if given is None else given[:, own] for given in (self.ranks, self.origins))
        return Places(start, end, ranks, origins)

    def all_ranks(self, device: torch.device) -> Tensor:
        return torch.arange(self.start, self.end, device=device)[None] if self.ranks is None else self.ranks


@dataclass(frozen=True)
class Rounding:
    """The float32 tables of some KV heads. Their rounded forms are [batch, kv_heads, d_head, tokens]."""

    key_mean: Tensor  # [kv_heads, d_head], before RoPE
    key_matrix: Tensor  # [kv_heads, d_head, d_head]
    key_inverse: Tensor
    value_size: Tensor  # [kv_heads]: the usual size of a value's numbers
    frequencies: Tensor  # RoPE's, one for each pair of dimensions that turns

    def of(self, kv_heads: Sequence[int]) -> "Rounding":
        if list(kv_heads) == list(range(len(self.key_mean))):
            return self
        by_head = {
            name: take(table, kv_heads, 0) for name, table in vars(self).items() if name != "frequencies"
        }
        return Rounding(**by_head, frequencies=self.frequencies)

    def key_forms(self, key: Tensor, places: Places) -> Tensor:
        key = self.from_origin(key.float(), places)
        return self.key_matrix.mT @ (key.mT - self._means(places))

    def value_forms(self, value: Tensor) -> Tensor:
        return (
            mixing_matrix(value.shape[-1], value.device) @ value.float().mT / self.value_size[:, None, None]
        )

    def keys(self, forms: Tensor, places: Places) -> Tensor:
        """The inverse of `key_forms`."""
        key = (self.key_inverse.mT @ forms + self._means(places)).mT
        return key if places.origins is None else turned(key, places.origins, self.frequencies)

    def values(self, forms: Tensor) -> Tensor:
        """From [batch, kv_heads, rows, d_head]: forms of values, or weighted sums of those."""
        return forms @ mixing_matrix(forms.shape[-1], forms.device) * self.value_size[:, None, None]

    def from_origin(self, x: Tensor, places: Places) -> Tensor:
        """Queries or keys as if their document began at position 0, so that padding cannot change the rounding."""
        return x if places.origins is None else turned(x, -places.origins, self.frequencies)

    def scores(self, query: Tensor, forms: Tensor, variance: Tensor, places: Places) -> Tensor:
        """Of scaled queries, as [batch, kv_heads, rows, d_head], with the keys at `places`."""
        query_forms = query @ self.key_inverse.mT
        scores = query_forms @ forms
        # All heads' rows in one product, since broadcasting would copy the waves for each.
        scores += (self.mean_weights(query).flatten(1, 2) @ self.waves(places)[:, 0]).view_as(scores)
        return scores.addcmul_(noise_gain(query_forms), variance, value=-1)

    def mean_weights(self, query: Tensor) -> Tensor:
        """The product of these with `waves` is the query's score with the mean key at each position."""
        pairs = len(self.frequencies)
        sizes = [pairs, pairs, query.shape[-1] - 2 * pairs]
        first, second, plain = query.split(sizes, -1)
        mean_first, mean_second, mean_plain = self.key_mean[:, None].split(sizes, -1)
        on_cos = torch.addcmul(first * mean_first, second, mean_second)
        on_sin = torch.addcmul(second * mean_first, first, mean_second, value=-1)
        return torch.cat([on_cos, on_sin, (plain * mean_plain).sum(-1, keepdim=True)], -1)

    def waves(self, places: Places) -> Tensor:
        """Each frequency's cos at each place, then each one's sin, then a one: [batch or 1, 1, waves, tokens]."""
        table = _waves(
            tuple(self.frequencies.tolist()), 1 << places.end.bit_length(), self.frequencies.device
        )
        if places.ranks is None:
            return table[None, None, :, places.start : places.end]
        return table[:, places.ranks.clamp(min=0)].transpose(0, 1)[:, None]

    def _means(self, places: Places) -> Tensor:
        pairs = len(self.frequencies)
        cos, sin, one = self.waves(places).split([pairs, pairs, 1], -2)
        first, second, plain = self.key_mean[..., None].split(
            [pairs, pairs, self.key_mean.shape[1] - 2 * pairs], 1
        )
        return torch.cat([first * cos - second * sin, second * cos + first * sin, plain * one], -2)


def noise_gain(query_forms: Tensor) -> Tensor:
    """Times a key's variance, this is what its score is lowered by.

    Noise of variance `v` in a score raises the mean of its exponential by `exp(v / 2)`. Without the correction,
    thousands of rounded tokens would draw attention away from the exact ones.
    """
    return query_forms.square().sum(-1, keepdim=True) / 2


class RoundingTables(nn.Module):
    """A layer's tables in its checkpoint. They are float32 seen as int32, so that casting the model spares them."""

    def __init__(self, kv_heads: int, d_head: int, rotary_width: int) -> None:
        super().__init__()
        matrix = kv_heads, d_head, d_head
        shapes = (kv_heads, d_head), matrix, matrix, (kv_heads,), (rotary_width // 2,)
        for field, shape in zip(fields(Rounding), shapes, strict=True):
            self.register_buffer(field.name, torch.zeros(shape, dtype=torch.int32))

    @classmethod
    def holding(cls, rounding: Rounding) -> "RoundingTables":
        kv_heads, d_head = rounding.key_mean.shape
        tables = cls(kv_heads, d_head, 2 * len(rounding.frequencies))
        for name, table in vars(rounding).items():
            setattr(tables, name, table.float().contiguous().clone().view(torch.int32))
        return tables

    def read(self) -> Rounding:
        return Rounding(**{name: table.view(torch.float32) for name, table in self._buffers.items()})  # type: ignore


def take(tensor: Tensor, heads: Sequence[int], axis: int = 1) -> Tensor:
    """These heads of a tensor. Neighbours need no copy."""
    if list(heads) == list(range(tensor.shape[axis])):
        return tensor
    if list(heads) == list(range(heads[0], heads[0] + len(heads))):
        return tensor.narrow(axis, heads[0], len(heads))
    return tensor.index_select(axis, torch.tensor(heads, device=tensor.device))


@cache
def mixing_matrix(size: int, device: torch.device) -> Tensor:
    """A symmetric rotation that spreads any one number over all: Hadamard's, and Hartley's for an odd factor."""
    with torch.inference_mode(False):
        odd = size // (size & -size)
        index = torch.arange(odd, dtype=torch.float32, device=device)
        angles = 2 * pi / odd * (index[:, None] * index % odd)
        matrix = angles.cos() + angles.sin()
        while len(matrix) < size:
            matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
        return matrix / size**0.5


@lru_cache(maxsize=4)  # all layers and sequences share one, or two where local layers turn at another rate
def _waves(frequencies: tuple[float, ...], length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        exactly = {"dtype": torch.float64, "device": "cpu"}
        angles = torch.tensor(frequencies, **exactly)[:, None] * torch.arange(length, **exactly)  # type: ignore
        return torch.cat([angles.cos(), angles.sin(), angles.new_ones(1, length)]).to(device, torch.float32)
