"""A decode step's attention on a CPU, through the compiled loops of `streaming.c`.

torch's kernels are made for many queries. Given a few, they take several times as long as reading the cache does.
The loops are built when the package is installed, and where that was not possible, torch's kernels do the work.
"""

import ctypes
import math
from functools import cache
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Folded = Float[Tensor, "batch kv_heads queries d_head"]
Cached = Float[Tensor, "batch kv_heads key d_head"]

_MOST_QUERIES = 8  # of one KV head; with more, arithmetic sets the time, and torch is better at that
_FEWEST_KEYS = 512
_STRETCH = 512  # keys that a core takes at a time


class _Cache(ctypes.Structure):
    _fields_ = (
        ("rows", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("batch", "kv_heads", "keys", "d_head")),
        *((name, ctypes.c_int64) for name in ("batch_stride", "head_stride")),
    )


@cache
def compiled_loops() -> ctypes.CDLL | None:
    try:
        loops = ctypes.CDLL(str(Path(__file__).with_name("streaming.x86_64.so")))
    except OSError:
        return None
    for loop in (loops.score, loops.mix):
        loop.argtypes = ctypes.POINTER(_Cache), ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p
        loop.restype = None
    return loops


def can_stream(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """`q` is folded. The loops read raw memory, so nothing may be tracing or differentiating the step."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    for tensor in (q, k, v):
        plain = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype == torch.float32
        if not plain or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
    end_to_end = k.stride()[2:] == v.stride()[2:] == (q.shape[3], 1)
    matching = k.shape == v.shape == (*q.shape[:2], k.shape[2], q.shape[3])
    worthwhile = q.shape[2] <= _MOST_QUERIES and k.shape[2] >= _FEWEST_KEYS
    return end_to_end and matching and worthwhile and compiled_loops() is not None


def attend_streaming(q: Folded, k: Cached, v: Cached, additive: Tensor | None) -> Folded:
    """softmax(QKᵀ / sqrt(d_head) + additive) V. Ask `can_stream` first."""
    loops = compiled_loops()
    assert loops is not None
    batch, kv_heads, queries, d_head = q.shape
    keys = k.shape[2]
    scores = q.new_empty(batch, kv_heads, queries, keys)
    _run(loops.score, k, q * d_head**-0.5, scores)
    if additive is not None:
        scores += additive
    parts = q.new_zeros(batch, kv_heads, math.ceil(keys / _STRETCH), queries, d_head)
    _run(loops.mix, v, scores.softmax(-1), parts)
    return parts.sum(2)


def _run(loop: Any, cached: Tensor, rows: Tensor, result: Tensor) -> None:
    layout = _Cache(cached.data_ptr(), *cached.shape, *cached.stride()[:2])
    rows = rows.contiguous()
    loop(layout, rows.data_ptr(), rows.shape[2], _STRETCH, torch.get_num_threads(), result.data_ptr())
