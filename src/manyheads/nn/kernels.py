"""softmax(QKᵀ / sqrt(d_head)) V, twice: written out to show its patterns, and fused for speed.

Neither repeats the keys and values. A KV head's query heads are folded into the query axis, so that they
look like more queries of one head, and the KV head is read from memory once for all of them.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from manyheads.nn.masks import AttentionMask
from manyheads.nn.streaming import attend_streaming, can_stream

Queries = Float[Tensor, "batch heads query d_head"]
Keys = Float[Tensor, "batch kv_heads key d_head"]

# With more queries than this, each head has enough of its own to pay for reading the keys.
MOST_FOLDED_QUERIES = 64


def attend_explicitly(
    q: Queries, k: Keys, v: Keys, masks: AttentionMask, dropout: float
) -> tuple[Queries, Float[Tensor, "batch heads query key"]]:
    """Each head's context `z`, and its patterns before dropout."""
    batch, heads, queries, d_head = q.shape
    _, kv_heads, keys, _ = k.shape
    wide = torch.promote_types(q.dtype, torch.float32)  # half-precision scores can overflow
    scores = _fold(q.to(wide) * d_head**-0.5, kv_heads) @ k.to(wide).mT
    scores = scores.view(batch, heads, queries, keys)
    additive = masks.additive(q, keys)
    if additive is None:
        patterns = scores.softmax(-1)
    else:
        additive, empty = _unmask_empty_rows(additive)
        patterns = (scores + additive).softmax(-1).masked_fill(empty, 0)
    patterns = patterns.to(v.dtype)
    z = _fold(functional.dropout(patterns, dropout), kv_heads) @ v
    return z.view(q.shape), patterns


def attend_fused(q: Queries, k: Keys, v: Keys, masks: AttentionMask, dropout: float) -> Queries:
    """Each head's context `z`, through torch's fused kernel."""
    _, heads, queries, _ = q.shape
    _, kv_heads, keys, _ = k.shape
    grouped = heads != kv_heads
    sdpa = functional.scaled_dot_product_attention
    # is_causal lines the first query up with the first key, which is right only without earlier keys.
    if masks.causal and masks.by_position_only and queries == keys <= (masks.window or keys):
        return sdpa(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=grouped)

    first = masks.first_key(queries, keys)
    k, v = k[:, :, first:], v[:, :, first:]
    additive = masks.additive(q, keys, first)
    empty = None
    if additive is not None:
        additive, empty = _unmask_empty_rows(additive)
    if queries <= MOST_FOLDED_QUERIES:
        folded = None if additive is None else _fold_mask(additive, heads, kv_heads, queries)
        z = _attend_folded(_fold(q, kv_heads), k, v, folded, dropout).reshape(q.shape)
    else:
        z = sdpa(q, k, v, additive, dropout, enable_gqa=grouped)
    return z if empty is None else z.masked_fill(empty, 0)


def _attend_folded(q: Tensor, k: Tensor, v: Tensor, additive: Tensor | None, dropout: float) -> Tensor:
    learns_bias = additive is not None and additive.requires_grad
    if not dropout and not learns_bias and can_stream(q, k, v):
        return attend_streaming(q, k, v, additive)
    return functional.scaled_dot_product_attention(q, k, v, additive, dropout)


def _fold(per_head: Tensor, kv_heads: int) -> Tensor:
    """(batch, heads, query, ...) to (batch, kv_heads, group * query, ...)."""
    return per_head.unflatten(1, (kv_heads, -1)).flatten(2, 3)


def _fold_mask(additive: Tensor, heads: int, kv_heads: int, queries: int) -> Tensor:
    if additive.shape[1] > 1:
        return _fold(additive.expand(-1, -1, queries, -1), kv_heads)
    return additive.repeat(1, 1, heads // kv_heads, 1) if additive.shape[2] > 1 else additive


def _unmask_empty_rows(additive: Tensor) -> tuple[Tensor, Tensor]:
    """Let a query that may see nothing see everything, since its softmax would be NaN, and say which did."""
    empty = additive.isneginf().all(-1, keepdim=True)
    return additive.masked_fill(empty, 0), empty
