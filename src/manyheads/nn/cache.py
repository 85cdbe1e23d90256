"""The keys and values that one layer has seen so far."""

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.errors import ManyheadsError

Entries = Float[Tensor, "batch kv_heads _key d_head"]


class KVCache:
    """One layer's keys and values, with each KV head held once.

    The first write allocates room for `capacity` tokens, in the shape, dtype and device of what it writes.
    Later writes go in place, and a full cache doubles. `len(cache)` is the number of tokens that it holds.
    """

    def __init__(self, capacity: int = 256) -> None:
        if not isinstance(capacity, int) or capacity < 1:
            raise ManyheadsError(f"a cache's capacity is a number of tokens, 1 or more, not {capacity!r}")
        self._length = 0
        self._keys = self._values = torch.empty(0, 0, capacity, 0)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"KVCache({self._length} of {self.capacity} tokens, {self.nbytes:,} bytes)"

    @property
    def capacity(self) -> int:
        return self._keys.shape[2]

    @property
    def nbytes(self) -> int:
        """The memory that is allocated, used or not."""
        return self._keys.nbytes + self._values.nbytes

    @property
    def keys(self) -> Entries:
        return self._keys[:, :, : self._length]

    @property
    def values(self) -> Entries:
        return self._values[:, :, : self._length]

    def append(self, keys: Entries, values: Entries) -> tuple[Entries, Entries]:
        """Add any number of tokens, and return views of all the keys and values."""
        if keys.ndim != 4 or keys.shape != values.shape:
            raise ManyheadsError(
                "keys and values must both be (batch, kv_heads, key, d_head), "
                f"not {tuple(keys.shape)} and {tuple(values.shape)}"
            )
        start = self._length
        end = start + keys.shape[2]
        fits = _layout(keys) == _layout(self._keys)
        if start and not fits:
            raise ManyheadsError(
                f"this cache holds (batch, kv_heads, d_head, dtype, device) = {_layout(self._keys)} "
                f"but was given {_layout(keys)}; use one KVCache for each layer and batch"
            )
        if end > self.capacity or not fits:
            capacity = max(end, 2 * self.capacity) if end > self.capacity else self.capacity
            self._keys = _reallocated(self.keys, keys, capacity)
            self._values = _reallocated(self.values, keys, capacity)
        self._keys[:, :, start:end] = keys
        self._values[:, :, start:end] = values
        self._length = end
        return self.keys, self.values

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens and the allocation. `truncate(0)` starts a new sequence."""
        if not isinstance(length, int) or not 0 <= length <= self._length:
            raise ManyheadsError(f"this cache can be cut to 0 to {self._length} tokens, not {length!r}")
        self._length = length
        if length == 0:
            self._keys, self._values = self._keys.detach(), self._values.detach()

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order, as beam search needs. Rows may repeat."""
        self._keys, self._values = self._keys[rows], self._values[rows]


def _layout(entries: Entries) -> tuple[int, int, int, torch.dtype, torch.device]:
    batch, kv_heads, _, d_head = entries.shape
    return batch, kv_heads, d_head, entries.dtype, entries.device


def _reallocated(held: Tensor, like: Entries, capacity: int) -> Entries:
    batch, kv_heads, _, d_head = like.shape
    buffer = like.new_empty(batch, kv_heads, capacity, d_head)
    if held.shape[2]:
        buffer[:, :, : held.shape[2]] = held
    return buffer
