"""The attention function through which a module attends while it has hooks inside its attention.

A module looks that function up by the name in its config, so it gets a copy of the config with ours. The model keeps
its own config, and so builds the masks that it always does. All other modules keep the model's own backend.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from manyheads.errors import ManyheadsError
from manyheads.modeling.layer import HOOKS_BACKEND
from manyheads.models.hooks.attached import SharedSetup, overridden
from manyheads.models.hooks.attention import AttentionInputs, read_scoring

# q, k, v and z are [batch, position, heads, d_head], and heads that share a KV head each have a copy of it. q and k
# come after RoPE and QK-norm. scores and pattern are [batch, heads, query, key], in float32. Two sites can only be
# read: visible_by_head is [batch, 1 or heads, query, key], and visible is [batch, query, key], where any head can see.
Site = Literal["q", "k", "v", "visible", "visible_by_head", "scores", "pattern", "z"]


def head_axis(site: Site) -> int:
    return 1 if site in ("scores", "pattern") else 2


@dataclass(frozen=True, eq=False)
class SiteHook:
    site: Site
    call: Callable[[Tensor], Tensor | None]
    heads: Sequence[int] | None = None
    early: bool = False  # it runs before the site's other hooks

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


# It sees all that the attention is given. It may return z, as [batch, heads, query, d_value], in the attention's place.
AttentionHook = Callable[[AttentionInputs], Tensor | None]


@dataclass
class _Route:
    config: Any  # the module's own, which names its backend
    hooks: tuple[SiteHook | AttentionHook, ...] = ()


@contextmanager
def _new_route(module: Any) -> Iterator[_Route]:
    AttentionInterface.register(HOOKS_BACKEND, _attend)
    # A module that builds its own mask would otherwise lose causality and padding silently.
    AttentionMaskInterface.register(HOOKS_BACKEND, eager_mask)
    route = _Route(module.config)
    config = copy.copy(module.config)
    config._attn_implementation_internal = HOOKS_BACKEND
    with overridden(module, "config", config):
        yield route


_routes = SharedSetup(_new_route)


@contextmanager
def routed(module: nn.Module, hook: SiteHook | AttentionHook) -> Iterator[None]:
    with _routes.on(module) as route:
        route.hooks += (hook,)
        try:
            yield
        finally:
            route.hooks = tuple(other for other in route.hooks if other is not hook)


def is_routed(module: nn.Module) -> bool:
    return _routes.get(module) is not None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    route = _routes.get(module)
    if route is None:
        raise ManyheadsError("hooks inside attention do not follow DataParallel's replicas; use one device")
    backend = route.config._attn_implementation or "eager"
    hooks = sorted(
        (hook for hook in route.hooks if isinstance(hook, SiteHook)), key=lambda hook: not hook.early
    )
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

    def hooked_pattern(present: list[int] | None) -> tuple[Tensor, bool]:
        """The pattern of these heads or of all, and whether a hook has changed it."""
        chosen = slice(None) if present is None else present
        own = scoring if present is None else scoring.of_heads(present)
        plain_scores = own.scores(query[:, chosen], key[:, chosen])
        scores = through_hooks("scores", plain_scores, present)
        is_shown = any(hook.site == "scores" for hook in hooks)
        plain_pattern = own.softmax_(scores.clone() if is_shown else scores)
        pattern = through_hooks("pattern", plain_pattern, present)
        changed = scores is not plain_scores or pattern is not plain_pattern
        return nn.functional.dropout(pattern.to(value.dtype), dropout, module.training), changed

    scoring = read_scoring(module, backend, query, key, attention_mask, options)
    query = by_head("q", query)
    keys = key, by_head("k", key)
    values = value, by_head("v", value)
    key, value, scoring = keys[1], values[1], scoring.after_hooks(keys, values)
    if any(hook.site in ("visible", "visible_by_head") for hook in hooks):
        visible = through_hooks("visible_by_head", scoring.visible(query, key))
        through_hooks("visible", visible.any(1))
    for hook in route.hooks:
        if (
            not isinstance(hook, SiteHook)
            and (z := hook(AttentionInputs(query, key, value, scoring))) is not None
        ):
            return z.transpose(1, 2).contiguous(), None

    wanted = [hook.heads for hook in hooks if hook.site in ("scores", "pattern")]
    if backend == "eager" or not scoring.fusable or None in wanted:
        pattern, _ = hooked_pattern(None)
        return scoring.z(pattern, value).transpose(1, 2).contiguous(), pattern

    z = scoring.fused(query, key, value, dropout if module.training else 0.0)
    if present := sorted({head for group in wanted for head in group or ()}):
        pattern, changed = hooked_pattern(present)
        if changed:
            z = z.index_copy(1, torch.tensor(present, device=z.device), (pattern @ value[:, present]).to(z))
    return z.transpose(1, 2).contiguous(), None
