"""The one way to read or change `q`, `k`, `v`, `pattern` and `z` in a forward pass.

`z` passes a pre-hook on the output projection, under any backend. The other sites exist only inside the attention
function, so while they are hooked the model attends through the one in this file.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import eager_mask

from manyheads.heads import HeadId
from manyheads.models.layers import Layer

# q, k, v and z are [batch, position, heads, d_head], and heads that share a KV head each have a copy of it. q and k
# come after RoPE and QK-norm. pattern is [batch, heads, query, key]. visible is [batch, query, key], and is only read.
Site = Literal["q", "k", "v", "visible", "pattern", "z"]
# A hook returns the tensor's replacement, or None to leave it as it is.
Hook = Callable[[Layer, Tensor], Tensor | None]
ModuleHook = Callable[[nn.Module, Site, Tensor], Tensor | None]

_BACKEND = "manyheads"
_module_hooks: ContextVar[tuple[ModuleHook, ...]] = ContextVar("module_hooks", default=())


@contextmanager
def add_hook(layers: Sequence[Layer], site: Site, hook: Hook) -> Iterator[None]:
    """Pass the tensor at `site` of each layer through `hook`. Hooks run in the order in which they were added."""
    with ExitStack() as hooks:
        for layer in layers:
            if layer.head_ids:
                hooks.enter_context(_hook_layer(layer, site, hook))
        yield


@contextmanager
def recording(layers: Sequence[Layer], site: Site) -> Iterator[dict[Layer, Tensor]]:
    """Each layer's tensor at `site`, from the latest forward pass."""
    recorded: dict[Layer, Tensor] = {}
    with add_hook(layers, site, recorded.__setitem__):
        yield recorded


@contextmanager
def ablated(
    layers: Sequence[Layer], heads: Collection[HeadId], means: Mapping[Layer, Tensor] | None = None
) -> Iterator[None]:
    """Replace the outputs of `heads` by zero, or by their rows of `means` ([heads, d_head] a layer)."""
    chosen = {layer: torch.tensor([head in heads for head in layer.heads]) for layer in layers}

    def replace(layer: Layer, z: Tensor) -> Tensor:
        replacement = z.new_zeros(()) if means is None else means[layer].to(z)
        return torch.where(chosen[layer].to(z.device)[:, None], replacement, z)

    with add_hook([layer for layer in layers if chosen[layer].any()], "z", replace):
        yield


def _hook_layer(layer: Layer, site: Site, hook: Hook) -> Any:
    turns = layer.turns()

    def before_projection(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if not next(turns):
            return None
        z = hook(layer, arguments[0].unflatten(-1, (len(layer.head_ids), -1)))
        return None if z is None else (z.flatten(-2), *arguments[1:])

    def inside_attention(module: nn.Module, reached: Site, tensor: Tensor) -> Tensor | None:
        if module is layer.attention and reached == site and next(turns):
            return hook(layer, tensor)
        return None

    if site == "z":
        return layer.out.register_forward_pre_hook(before_projection)
    return add_module_hook(layer.model, inside_attention)


@contextmanager
def add_module_hook(model: nn.Module, hook: ModuleHook) -> Iterator[None]:
    """Show `hook` every site inside every attention module, which serves before the layers are known."""
    AttentionInterface.register(_BACKEND, _attend)
    # Without a mask builder of the same name, causality and padding would vanish silently.
    AttentionMaskInterface.register(_BACKEND, eager_mask)
    # Stacks and modules may hold their own copies of the config, which `set_attn_implementation` misses.
    held = (getattr(module, "config", None) for module in model.modules())
    configs = {id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values()
    backends = [config._attn_implementation for config in configs]
    token = _module_hooks.set((*_module_hooks.get(), hook))
    try:
        for config in configs:
            config._attn_implementation_internal = _BACKEND
        yield
    finally:
        for config, backend in zip(configs, backends, strict=True):
            config._attn_implementation_internal = backend
        _module_hooks.reset(token)


def _through_hooks(module: nn.Module, site: Site, tensor: Tensor) -> Tensor:
    for hook in _module_hooks.get():
        replacement = hook(module, site, tensor)
        if replacement is not None:
            tensor = replacement
    return tensor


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
    def by_head(site: Site, tensor: Tensor) -> Tensor:
        if tensor.shape[1] < heads:
            tensor = tensor.repeat_interleave(heads // tensor.shape[1], 1)
        return _through_hooks(module, site, tensor.transpose(1, 2)).transpose(1, 2)

    batch, heads, queries, d_head = query.shape
    keys = key.shape[2]
    query, key, value = by_head("q", query), by_head("k", key), by_head("v", value)

    scores = query.float() @ key.float().mT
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
    _through_hooks(module, "visible", visible.expand(batch, queries, keys))
    if s_aux is not None:
        # A learned sink takes a share of every row and writes nothing.
        sinks = s_aux.float().reshape(1, heads, 1, 1).expand(batch, heads, queries, 1)
        scores = torch.cat([scores, sinks], -1)
    pattern = _through_hooks(module, "pattern", scores.softmax(-1)[..., :keys]).to(value.dtype)
    return (pattern @ value).transpose(1, 2).contiguous(), pattern
