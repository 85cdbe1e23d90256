"""Run a model with an attention function of the caller's."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface

from manyheads.models.hooks.attention import Scoring, read_scoring
from manyheads.models.layers import Layer

_BACKEND = "manyheads_own"


@dataclass(frozen=True)
class AttentionInputs:
    """What a layer attends with, after RoPE and QK-norm. Heads that share a KV head each have a copy of it."""

    query: Float[Tensor, "batch heads query d_head"]
    key: Float[Tensor, "batch heads key d_head"]
    value: Float[Tensor, "batch heads key d_value"]
    scoring: Scoring


# It returns z, as [batch, heads, query, d_value].
Attend = Callable[[Layer, AttentionInputs], Tensor]

# For each attention module that is taken over: its layer, its function, and its own config.
_routes: dict[nn.Module, tuple[Layer, Attend, Any]] = {}


@contextmanager
def attending_with(layers: Sequence[Layer], attend: Attend) -> Iterator[None]:
    """Within this, `attend` computes the attention of `layers`. Hooks inside attention are not called."""
    AttentionInterface.register(_BACKEND, _backend)
    modules: list[Any] = [layer.attention for layer in layers]
    for layer, module in zip(layers, modules, strict=True):
        _routes[module] = layer, attend, module.config
        # The model keeps its own config, so it builds the masks that it always does.
        module.config = copy.copy(module.config)
        module.config._attn_implementation_internal = _BACKEND
    try:
        yield
    finally:
        for module in modules:
            _, _, module.config = _routes.pop(module)


def _backend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    layer, attend, config = _routes[module]
    scoring = read_scoring(
        module, config._attn_implementation or "eager", query, key, attention_mask, options
    )
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1:
        key = key.repeat_interleave(group_size, 1)
        value = value.repeat_interleave(group_size, 1)
    z = attend(layer, AttentionInputs(query, key, value, scoring))
    return z.transpose(1, 2).contiguous(), None
