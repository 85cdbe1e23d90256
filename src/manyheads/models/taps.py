"""Taps: a registered attention function that shows queries, keys, values and patterns as they pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import eager_mask

from manyheads.models.layers import Layer

_NAME = "manyheads_tap"


@dataclass(frozen=True)
class Attended:
    """One layer's attention on one batch. Queries and keys come after RoPE and QK-norm."""

    query: Float[Tensor, "batch heads query d_head"]
    key: Float[Tensor, "batch kv_heads key d_head"]
    value: Float[Tensor, "batch kv_heads key d_value"]
    pattern: Float[Tensor, "batch heads query key"]
    visible: Bool[Tensor, "batch query key"]


# An observer may return a pattern, which the layer then uses in place of its own.
_observer: ContextVar[Callable[[nn.Module, Attended], Tensor | None]] = ContextVar("observer")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    batch, heads, queries, d_head = query.shape
    group, keys = heads // key.shape[1], key.shape[2]
    scores = query.float() @ key.float().repeat_interleave(group, 1).mT
    scores = scores * (d_head**-0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if position_bias is not None:
        scores = scores + position_bias
    if attention_mask is None:
        visible = torch.ones(1, 1, 1, dtype=torch.bool, device=query.device)
    else:
        scores = scores + attention_mask
        visible = attention_mask[:, 0] > torch.finfo(attention_mask.dtype).min / 2
    if s_aux is not None:
        # A learned sink takes a share of every row and writes nothing.
        sinks = s_aux.float().reshape(1, heads, 1, 1).expand(batch, heads, queries, 1)
        scores = torch.cat([scores, sinks], -1)
    pattern = scores.softmax(-1)[..., :keys]
    seen = Attended(query, key, value, pattern, visible.expand(batch, queries, keys))
    replacement = _observer.get()(module, seen)
    pattern = (pattern if replacement is None else replacement).to(value.dtype)
    return (pattern @ value.repeat_interleave(group, 1)).transpose(1, 2).contiguous(), pattern


@contextmanager
def tapped_modules(
    model: nn.Module, observe: Callable[[nn.Module, Attended], Tensor | None]
) -> Iterator[None]:
    """Route every call of transformers' attention interface in `model` past `observe`."""
    AttentionInterface.register(_NAME, _attend)
    # Without a mask builder of the same name, causality and padding would vanish silently.
    AttentionMaskInterface.register(_NAME, eager_mask)
    # Stacks and modules may hold their own copies of the config, which `set_attn_implementation` misses.
    held = (getattr(module, "config", None) for module in model.modules())
    configs = {id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values()
    backends = [config._attn_implementation for config in configs]
    token = _observer.set(observe)
    try:
        for config in configs:
            config._attn_implementation_internal = _NAME
        yield
    finally:
        for config, backend in zip(configs, backends, strict=True):
            config._attn_implementation_internal = backend
        _observer.reset(token)


@contextmanager
def tapped(
    model: nn.Module, layers: Sequence[Layer], observe: Callable[[Layer, Attended], Tensor | None]
) -> Iterator[None]:
    """Call `observe` as each of `layers` attends. A layer without heads never does."""
    turns = [(layer, layer.turns()) for layer in layers]

    def dispatch(module: nn.Module, seen: Attended) -> Tensor | None:
        due = [layer for layer, turn in turns if layer.attention is module and next(turn)]
        return observe(due[0], seen) if due else None

    with tapped_modules(model, dispatch):
        yield
