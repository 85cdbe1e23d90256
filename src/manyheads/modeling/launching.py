"""Describe a `PagedLayer` and a batch to the Triton kernels, and launch those.

Every grid follows from shapes alone and nothing is read back, so a CUDA graph can hold a launch.
"""

import os
from importlib.util import find_spec
from math import pi
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .keeps import WIDTHS
from .packing import ERROR, STEP
from .pages import Batch, PagedLayer
from .rope import turned
from .rounding import Rounding, mixing_matrix

_STORED_ROWS = 16
_DECODING_ROWS = 16  # the fewest that a matrix product takes
_PREFILL_ROWS = 64
_MOST_SPLITS = 16
_BUSY_PROGRAMS = 512  # about four for each processor of a large GPU
_SPLIT_TOKENS = 512  # the fewest keys that are worth a split


class Heads(NamedTuple):
    windows: Tensor  # [kv_heads]: at most the reach
    bits: Tensor  # [kv_heads, 2], with 0 for none
    addresses: Tensor  # [kv_heads, 4]: the group and offset of the exact stripe, and of the packed one
    readers: Tensor  # [kv_heads, the most heads of any], filled up with -1
    sinks: Tensor  # [heads]
    reach: Tensor  # [1]
    softmax: Tensor  # [2]: the scaling, and the softcap or 0


class KernelRounding(NamedTuple):
    key_mean: Tensor
    key_matrix: Tensor
    query_matrix: Tensor  # the transposed inverse
    value_size: Tensor
    mixing: Tensor
    tile_means: Tensor  # [kv_heads, d_head, tile]: the mean key at the first positions
    # RoPE takes number `i` to `x[i] * cos(a) + x[partners[i]] * sin(a)`, with `a = 2 * pi * turns[i] * position`.
    partners: Tensor
    turns: Tensor  # in float64
    steps: Tensor  # by the number of bits
    variances: Tensor


class _Pages(NamedTuple):
    pool: Tensor
    numbers: Tensor  # the pool in the model's dtype
    stride: int  # between pages, in bytes
    tables: tuple[Tensor, ...]
    table_stride: int
    starts: Tensor
    ends: Tensor
    lengths: Tensor
    sequences: int
    search_step: int  # the first of a bisection over the sequences


def has_kernels(device: torch.device) -> bool:
    """Triton's interpreter runs them anywhere, but only tests want that."""
    is_wanted = device.type == "cuda" or os.environ.get("MANYHEADS_INTERPRET_KERNELS") == "1"
    return is_wanted and find_spec("triton") is not None


def describe(layer: PagedLayer, device: torch.device) -> tuple[Heads, KernelRounding | None]:
    readers = [layer.readers(kv_head) for kv_head in range(len(layer.keeps))]
    group_size = max(map(len, readers))
    sinks = (
        torch.full((len(layer.kv_of_head),), -1e30) if layer.softmax.sinks is None else layer.softmax.sinks
    )

    def whole(numbers: Any) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=device)

    heads = Heads(
        windows=whole([min(keep.window or layer.reach, layer.reach) for keep in layer.keeps]),
        bits=whole([keep.bits or (0, 0) for keep in layer.keeps]),
        addresses=whole(layer.addresses).view(-1, 4),
        readers=whole([own + [-1] * (group_size - len(own)) for own in readers]),
        sinks=sinks.detach().to(device, torch.float32),
        reach=whole([layer.reach]),
        softmax=torch.tensor([layer.softmax.scaling, layer.softmax.softcap or 0], dtype=torch.float32).to(
            device
        ),
    )
    return heads, _tables(layer.rounding, layer.d_head) if layer.rounding else None


def _tables(rounding: Rounding, d_head: int) -> KernelRounding:
    device, pairs = rounding.key_mean.device, len(rounding.frequencies)
    positions = torch.arange(_tile(d_head), device=device)[None]
    means = turned(
        rounding.key_mean[None, :, None].expand(-1, -1, _tile(d_head), -1), positions, rounding.frequencies
    )
    partners = torch.arange(_width(d_head), dtype=torch.int32, device=device)
    partners[: 2 * pairs] = partners[: 2 * pairs].roll(pairs)
    turns = rounding.frequencies.double() / (2 * pi)
    errors = [ERROR.get(bits, 0) for bits in range(max(WIDTHS) + 1)]
    tables = KernelRounding(
        key_mean=rounding.key_mean,
        key_matrix=rounding.key_matrix,
        query_matrix=rounding.key_inverse.mT,
        value_size=rounding.value_size,
        mixing=mixing_matrix(d_head, device),
        tile_means=means[0].mT,
        partners=partners,
        turns=torch.cat([-turns, turns, turns.new_zeros(d_head - 2 * pairs)]),
        steps=rounding.key_mean.new_tensor([STEP.get(bits, 0) for bits in range(max(WIDTHS) + 1)]),
        variances=rounding.key_mean.new_tensor([error * (1 - error) for error in errors]),
    )
    return KernelRounding(*(table.contiguous() for table in tables))


def store(key: Tensor, value: Tensor, batch: Batch, heads: Heads, rounding: KernelRounding | None) -> None:
    """`PagedLayer.store`, for contiguous tensors."""
    from .kernels import store

    tokens, kv_heads, d_head = key.shape
    sizes = {"D_HEAD": d_head, "WIDTH": _width(d_head), "BLOCK": batch.block_size, "ROWS": _STORED_ROWS}
    grid = -(-tokens // _STORED_ROWS), kv_heads
    store[grid](key, value, tokens, _pages(batch, key.dtype), heads, rounding, **sizes)


def attend(
    query: Tensor, output: Tensor, batch: Batch, heads: Heads, rounding: KernelRounding | None
) -> None:
    """`PagedLayer.attend`, for contiguous tensors."""
    from .kernels import attend, merge

    tokens, head_count, d_head = query.shape
    kv_heads, group_size = heads.readers.shape
    rows = max(_DECODING_ROWS if batch.is_decoding else _PREFILL_ROWS, _power_of_two(group_size))
    splits = _splits(batch, kv_heads)
    parts, log_totals = output, None
    if splits > 1:
        parts = query.new_empty(tokens, head_count, splits, d_head, dtype=torch.float32)
        log_totals = parts.new_empty(tokens, head_count, splits)
    # Each sequence may leave its last rows empty, so it gets one program more.
    grid = tokens // (rows // group_size) + len(batch.lengths), kv_heads, splits
    sizes = {"D_HEAD": d_head, "WIDTH": _width(d_head)}
    tiles = {"BLOCK": batch.block_size, "ROWS": rows, "TILE": _tile(d_head)}
    pages = _pages(batch, query.dtype)
    attend[grid](query, parts, log_totals, head_count, group_size, pages, heads, rounding, **sizes, **tiles)
    if splits > 1:
        merge[(tokens * head_count,)](parts, log_totals, output, **sizes, SPLITS=splits)


def _splits(batch: Batch, kv_heads: int) -> int:
    """A few long sequences would leave most of a GPU idle while they decode."""
    if not batch.is_decoding:
        return 1
    longest = batch.tables[0].shape[1] * batch.block_size
    wanted = _BUSY_PROGRAMS // (len(batch.lengths) * kv_heads)
    return _power_of_two(max(min(wanted, longest // _SPLIT_TOKENS, _MOST_SPLITS), 1))


def _pages(batch: Batch, dtype: torch.dtype) -> _Pages:
    [table_stride] = {table.stride(0) for table in batch.tables}
    return _Pages(
        pool=batch.pool,
        numbers=batch.pool.view(dtype),
        stride=batch.pool.stride(0),
        tables=tuple(batch.tables),
        table_stride=table_stride,
        starts=batch.starts,
        ends=batch.ends,
        lengths=batch.lengths,
        sequences=len(batch.lengths),
        search_step=max(_power_of_two(len(batch.lengths)) // 2, 2),  # Triton would take a 1 for a constant
    )


def _width(d_head: int) -> int:
    return max(_power_of_two(d_head), 16)


def _tile(d_head: int) -> int:
    return 64 if d_head <= 128 else 32


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
