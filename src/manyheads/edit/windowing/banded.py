"""Attention through a window over one sequence, at a cost that grows with the window and not with the context."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from manyheads.models.hooks.own_attention import AttentionInputs
from manyheads.models.windows import SINK_TOKENS

# Queries are taken in blocks, and each block reads the first tokens, the window before it, and itself.
_SMALLEST_BLOCK = 64
_LARGEST_BLOCK = 256


def windowed_attention(
    inputs: AttentionInputs, windows: Sequence[int | None], tokens_read: int, *, has_own_window: bool
) -> Float[Tensor, "1 heads query d_value"]:
    """Each head's z under its own window. `tokens_read` counts the queries and all tokens before them.

    The layer's mask is taken to be plainly causal, unless the layer has a sliding window of its own.
    """
    outputs = []
    order = []
    for window in dict.fromkeys(windows):
        heads = [head for head, own in enumerate(windows) if own == window]
        group = _only_heads(inputs, heads)
        if window is None:
            outputs.append(_attend(group))
        else:
            outputs.append(_banded(group, window, tokens_read, has_own_window))
        order += heads
    if len(outputs) == 1:
        return outputs[0]
    return torch.cat(outputs, 1).index_select(1, torch.tensor(order, device=inputs.query.device).argsort())


def in_bfloat16(inputs: AttentionInputs) -> AttentionInputs:
    if not inputs.scoring.fusable:
        return inputs
    # Keys share a large constant part. The softmax ignores it, and rounding it would drown the rest.
    key = inputs.key - inputs.key.detach().mean(2, keepdim=True)
    mask = inputs.scoring.mask
    if mask is not None and mask.dtype != torch.bool:
        mask = inputs.scoring.visible(inputs.query, key)
    scoring = replace(inputs.scoring, mask=mask)
    return AttentionInputs(inputs.query.bfloat16(), key.bfloat16(), inputs.value.bfloat16(), scoring)


def _only_heads(inputs: AttentionInputs, heads: list[int]) -> AttentionInputs:
    if len(heads) == inputs.query.shape[1]:
        return inputs
    index = torch.tensor(heads, device=inputs.query.device)
    query, key, value = (tensor.index_select(1, index) for tensor in (inputs.query, inputs.key, inputs.value))
    return AttentionInputs(query, key, value, inputs.scoring.of_heads(heads))


def _attend(inputs: AttentionInputs) -> Float[Tensor, "batch heads query d_value"]:
    if inputs.scoring.fusable:
        return inputs.scoring.fused(inputs.query, inputs.key, inputs.value, dropout=0.0)
    return inputs.scoring.pattern(inputs.query, inputs.key).to(inputs.value.dtype) @ inputs.value


def _banded(inputs: AttentionInputs, window: int, tokens_read: int, has_own_window: bool) -> Tensor:
    queries, keys = inputs.query.shape[2], inputs.key.shape[2]
    query_index, key_index, visible = _band(queries, keys, window, tokens_read, inputs.query.device)
    if has_own_window:
        allowed = inputs.scoring.visible(inputs.query, inputs.key)[0, 0]
        visible = visible & allowed[query_index[:, :, None], key_index[:, None]]
    blocks = AttentionInputs(
        _in_blocks(inputs.query, query_index),
        _in_blocks(inputs.key, key_index),
        _in_blocks(inputs.value, key_index),
        replace(inputs.scoring, mask=visible[:, None], causal=False),
    )
    return _attend(blocks).transpose(0, 1).flatten(1, 2)[None, :, :queries]


@lru_cache(maxsize=4)  # every layer asks for the same few
def _band(
    queries: int, keys: int, window: int, tokens_read: int, device: torch.device
) -> tuple[Int[Tensor, "blocks query"], Int[Tensor, "blocks key"], Bool[Tensor, "blocks query key"]]:
    """Each block's queries, its keys, and which of those each query sees."""
    block = min(max(_SMALLEST_BLOCK, window // 2), _LARGEST_BLOCK)
    starts = torch.arange(0, queries, block, device=device)[:, None]
    # The last block is filled up with copies of the last query.
    query_index = (starts + torch.arange(block, device=device)).clamp(max=queries - 1)

    # Positions count from the start of the text. A layer with a sliding window of its own may have dropped its
    # first keys already.
    first_query = tokens_read - queries
    first_key = tokens_read - keys
    sinks = torch.arange(SINK_TOKENS, device=device).expand(len(starts), -1)
    recent = first_query + starts + torch.arange(-window, block, device=device)
    key_position = torch.cat([sinks, recent], 1)
    distance = (first_query + query_index)[:, :, None] - key_position[:, None]

    visible = (distance < window) & (key_position[:, None] >= SINK_TOKENS)
    visible[:, :, :SINK_TOKENS] = True
    visible &= (distance >= 0) & (key_position[:, None] >= first_key)
    return query_index, (key_position - first_key).clamp(0, keys - 1), visible


def _in_blocks(
    vectors: Float[Tensor, "1 heads position width"], index: Int[Tensor, "blocks taken"]
) -> Float[Tensor, "blocks heads taken width"]:
    return vectors.squeeze(0).index_select(1, index.flatten()).unflatten(1, index.shape).transpose(0, 1)
