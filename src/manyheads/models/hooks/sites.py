"""The one way to read or change `q`, `k`, `v`, `pattern` and `z` in a forward pass.

`z` passes a pre-hook on the output projection. The other sites exist only inside the attention function, so a module
that has such a hook attends through the function in this file. All other layers keep the model's own backend.
"""

import copy
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask

from manyheads.heads import HeadId
from manyheads.models.hooks.attention import read_scoring
from manyheads.models.layers import Layer

# q, k, v and z are [batch, position, heads, d_head], and heads that share a KV head each have a copy of it. q and k
# come after RoPE and QK-norm. pattern is [batch, heads, query, key], in float32. Two sites can only be read:
# visible_by_head is [batch, 1 or heads, query, key], and visible is [batch, query, key], true where any head can see.
Site = Literal["q", "k", "v", "visible", "visible_by_head", "pattern", "z"]
# A hook returns the tensor's replacement, or None to leave it as it is.
Hook = Callable[[Layer, Tensor], Tensor | None]
ModuleHook = Callable[[nn.Module, Site, Tensor], Tensor | None]

_BACKEND = "manyheads"
_INSIDE_ATTENTION: tuple[Site, ...] = ("q", "k", "v", "visible", "pattern")


@dataclass(frozen=True, eq=False)
class _SiteHook:
    site: Site
    call: Callable[[Tensor], Tensor | None]
    heads: Sequence[int] | None = None

    def apply(self, tensor: Tensor, present: Sequence[int] | None = None) -> Tensor:
        """`present` lists the heads that `tensor` holds, where that is not all of them."""
        if self.heads is None:
            replacement = self.call(tensor)
            return tensor if replacement is None else replacement
        indices = self.heads if present is None else [present.index(head) for head in self.heads]
        index = torch.tensor(indices, device=tensor.device)
        axis = head_axis(self.site)
        replacement = self.call(tensor.index_select(axis, index))
        return tensor if replacement is None else tensor.index_copy(axis, index, replacement.to(tensor))


@dataclass
class _Route:
    """A module's own config, which names its backend, and its hooks."""

    config: Any
    hooks: tuple[_SiteHook, ...] = ()


# Hooks belong to a module and not to a thread, as torch's do: a streamer runs `generate` in another thread.
_routes: dict[nn.Module, _Route] = {}
_routes_lock = threading.Lock()


def head_axis(site: Site) -> int:
    return 1 if site == "pattern" else 2


@contextmanager
def add_hook(
    layers: Sequence[Layer], site: Site, hook: Hook, *, heads: Sequence[int] | None = None
) -> Iterator[None]:
    """Pass the tensor at `site` of each layer through `hook`. Hooks run in the order in which they were added.

    With `heads`, which are indices into the layer's heads, the hook sees only those, and no other pattern is formed.
    """
    with ExitStack() as hooks:
        for layer in layers:
            if layer.head_ids:
                hooks.enter_context(_hook_layer(layer, site, hook, heads))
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


@contextmanager
def add_module_hook(model: nn.Module, hook: ModuleHook) -> Iterator[None]:
    """Show `hook` every site inside every attention module, which serves before the layers are known."""
    with ExitStack() as hooks:
        for module in model.modules():
            has_config = isinstance(getattr(module, "config", None), PreTrainedConfig)
            if has_config and not isinstance(module, PreTrainedModel):
                for site in _INSIDE_ATTENTION:
                    hooks.enter_context(_routed(module, _SiteHook(site, partial(hook, module, site))))
        yield


def uncompiled(model: nn.Module) -> AbstractContextManager[Any]:
    """A graph that `torch.compile` has already made knows nothing of later hooks, so within this it is not used."""
    is_compiled = any(
        module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()


def is_hooked(layer: Layer) -> bool:
    """Whether any of the layer's sites has a hook now."""
    return layer.attention in _routes or bool(layer.out._forward_pre_hooks)


def _hook_layer(
    layer: Layer, site: Site, hook: Hook, heads: Sequence[int] | None
) -> AbstractContextManager[Any]:
    turns = layer.turns()
    site_hook = _SiteHook(site, lambda tensor: hook(layer, tensor) if next(turns) else None, heads)

    def before_projection(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        z = site_hook.apply(arguments[0].unflatten(-1, (len(layer.head_ids), -1)))
        return z.flatten(-2), *arguments[1:]

    if site == "z":
        return layer.out.register_forward_pre_hook(before_projection)
    return _routed_layer(layer, site_hook)


@contextmanager
def _routed_layer(layer: Layer, hook: _SiteHook) -> Iterator[None]:
    with layer.through_interface(), _routed(layer.attention, hook):
        yield


@contextmanager
def _routed(module: Any, hook: _SiteHook) -> Iterator[None]:
    """A module looks its attention function up by the name in its config, so it gets a copy with ours."""
    with _routes_lock:
        if module not in _routes:
            AttentionInterface.register(_BACKEND, _attend)
            # A module that builds its own mask would otherwise lose causality and padding silently.
            AttentionMaskInterface.register(_BACKEND, eager_mask)
            _routes[module] = _Route(module.config)
            module.config = copy.copy(module.config)
            module.config._attn_implementation_internal = _BACKEND
        route = _routes[module]
        route.hooks += (hook,)
    try:
        yield
    finally:
        with _routes_lock:
            route.hooks = tuple(other for other in route.hooks if other is not hook)
            if not route.hooks:
                module.config = _routes.pop(module).config


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    # A model that was copied while it was hooked comes here with no route.
    route = _routes.get(module) or _Route(module.config)
    backend = route.config._attn_implementation or "eager"
    hooks = route.hooks
    heads = query.shape[1]

    def through_hooks(site: Site, tensor: Tensor, present: Sequence[int] | None = None) -> Tensor:
        for hook in hooks:
            if hook.site == site:
                tensor = hook.apply(tensor, present)
        return tensor

    def by_head(site: Site, tensor: Tensor) -> Tensor:
        if tensor.shape[1] < heads:
            tensor = tensor.repeat_interleave(heads // tensor.shape[1], 1)
        return through_hooks(site, tensor.transpose(1, 2)).transpose(1, 2)

    def dropped(pattern: Tensor) -> Tensor:
        return nn.functional.dropout(pattern.to(value.dtype), dropout, module.training)

    scoring = read_scoring(module, backend, query, key, attention_mask, options)
    query = by_head("q", query)
    key = by_head("k", key)
    value = by_head("v", value)
    if any(hook.site in ("visible", "visible_by_head") for hook in hooks):
        visible = through_hooks("visible_by_head", scoring.visible(query, key))
        through_hooks("visible", visible.any(1))

    wanted = [hook.heads for hook in hooks if hook.site == "pattern"]
    if backend == "eager" or not scoring.fusable or None in wanted:
        pattern = dropped(through_hooks("pattern", scoring.pattern(query, key)))
        return (pattern @ value).transpose(1, 2).contiguous(), pattern

    z = scoring.fused(query, key, value, dropout if module.training else 0.0)
    chosen = sorted({head for group in wanted for head in group or ()})
    if chosen:
        own = scoring.of_heads(chosen).pattern(query[:, chosen], key[:, chosen])
        pattern = through_hooks("pattern", own, chosen)
        if pattern is not own:
            chosen_z = dropped(pattern) @ value[:, chosen]
            z = z.index_copy(1, torch.tensor(chosen, device=z.device), chosen_z.to(z))
    return z.transpose(1, 2).contiguous(), None
