"""The one way to read or change a layer's `q`, `k`, `v`, `scores`, `pattern` and `z` in a forward pass.

`z` passes a pre-hook on the output projection. The other sites exist only inside the attention function, so a module
that has such a hook attends through the function in `routing.py`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from manyheads.heads import HeadId
from manyheads.models.hooks.attached import before_forward, open_contexts, undone_in_copies
from manyheads.models.hooks.attention import AttentionInputs
from manyheads.models.hooks.routing import AttentionHook, Site, SiteHook, is_routed, routed
from manyheads.models.layers import Layer

__all__ = ["Site", "ablated", "add_attention_hook", "add_hook", "add_module_hook", "is_hooked", "recording"]

# A hook returns the tensor's replacement, or None to leave it as it is.
Hook = Callable[[Layer, Tensor], Tensor | None]
ModuleHook = Callable[[nn.Module, Site, Tensor], Tensor | None]

_INSIDE_ATTENTION: tuple[Site, ...] = ("q", "k", "v", "visible", "pattern")


@contextmanager
def add_hook(
    layers: Sequence[Layer],
    site: Site,
    hook: Hook,
    *,
    heads: Sequence[int] | None = None,
    early: bool = False,
) -> Iterator[None]:
    """Pass the tensor at `site` of each layer through `hook`. Hooks run in the order in which they were added.

    With `heads`, which are indices into the layer's heads, the hook sees only those, and no other pattern is formed.
    Inside the attention, `early` hooks run before the others.
    """
    with ExitStack() as hooks:
        for layer in layers:
            if layer.head_ids:
                site_hook = SiteHook(site, _in_turn(layer, hook), heads, early)
                hooks.enter_context(
                    _hook_z(layer, site_hook) if site == "z" else _hook_inside(layer, site_hook)
                )
        yield


@contextmanager
def add_attention_hook(
    layers: Sequence[Layer], hook: Callable[[Layer, AttentionInputs], Tensor | None]
) -> Iterator[None]:
    """Show `hook` what each layer attends with. If it returns z, as [batch, heads, query, d_value], that is used."""
    with ExitStack() as hooks:
        for layer in layers:
            if layer.head_ids:
                hooks.enter_context(_hook_inside(layer, _in_turn(layer, hook)))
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
                    hooks.enter_context(routed(module, SiteHook(site, partial(hook, module, site))))
        yield


def is_hooked(layer: Layer) -> bool:
    """Whether any of the layer's sites has a hook now, or the user has a context open on its model."""
    return is_routed(layer.attention) or bool(layer.out._forward_pre_hooks or open_contexts(layer.model))


def _in_turn(layer: Layer, hook: Callable[[Layer, Any], Tensor | None]) -> Callable[[Any], Tensor | None]:
    """Where layers share their modules, the hook sees only this layer's calls."""
    turns = layer.turns()
    return lambda given: hook(layer, given) if next(turns) else None


def _hook_z(layer: Layer, hook: SiteHook) -> AbstractContextManager[None]:
    def before_projection(_: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> Any:
        z = hook.apply(arguments[0].unflatten(-1, (len(layer.head_ids), -1)))
        return (z.flatten(-2), *arguments[1:]), keywords

    return before_forward(layer.out, before_projection)


@contextmanager
def _hook_inside(layer: Layer, hook: SiteHook | AttentionHook) -> Iterator[None]:
    module = layer.attention
    own_class, own_names = type(module), set(vars(module))

    def restore(twin: nn.Module) -> None:
        twin.__class__ = own_class
        for name in added:
            vars(twin).pop(name, None)

    # `through_interface` may lend the module another class, with attributes of its own.
    with undone_in_copies(module, restore), layer.through_interface():
        added = vars(module).keys() - own_names
        with routed(module, hook):
            yield
