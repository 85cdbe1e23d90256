"""Hooks on chosen heads that know where in the sequence a tensor lies, which under a cache is not at its start."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from manyheads.heads import HeadId
from manyheads.models.hooks.sites import Site, add_hook, head_axis
from manyheads.models.layers import Layer


@dataclass(frozen=True)
class Span:
    """Absolute positions of one head's tensor in one forward pass."""

    start: int  # of its first row: a query, or for k and v a key
    new_start: int  # of its first row that did not come from the cache
    first_key: int  # of a pattern's first column
    end: int  # the tokens so far; a static cache has empty slots beyond it
    keys_end: int  # the same for the keys, which differs in cross-attention
    prompt_length: int  # the tokens in the pass that began the sequence


# It is given [batch, position, d_head] or [batch, query, key], and returns the replacement or None.
HeadHook = Callable[[HeadId, Tensor, Span], Tensor | None]


@contextmanager
def add_head_hook(
    layers: Sequence[Layer], heads: Collection[HeadId], site: Site, hook: HeadHook
) -> Iterator[None]:
    """Pass each of these heads' tensors at `site` through `hook`."""
    with ExitStack() as hooks:
        for layer in layers:
            indices = [index for index, head in enumerate(layer.heads) if head in heads]
            if indices:
                follower = _Follower(layer, site, indices, hook)
                hooks.enter_context(
                    layer.attention.register_forward_pre_hook(follower.begin, with_kwargs=True)
                )
                hooks.enter_context(add_hook([layer], site, follower.visit, heads=indices))
        yield


@dataclass
class _Follower:
    """Follows one layer through the steps of a generation."""

    layer: Layer
    site: Site
    indices: list[int]
    hook: HeadHook
    cache: Any = None
    queries: int = 0
    prompt_length: int | None = None

    def begin(self, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = [*arguments, *keywords.values()]
        self.cache = next((value for value in given if isinstance(value, Cache)), None)
        self.queries = (arguments[0] if arguments else keywords["hidden_states"]).shape[1]

    def visit(self, layer: Layer, tensor: Tensor) -> Tensor | None:
        span = self._span(tensor)
        axis = head_axis(self.site)
        own = tensor.unbind(axis)
        results = [
            self.hook(layer.heads[index], part, span) for index, part in zip(self.indices, own, strict=True)
        ]
        if all(result is None for result in results):
            return None
        pairs = zip(own, results, strict=True)
        return torch.stack([part if result is None else result.to(part) for part, result in pairs], axis)

    def _span(self, tensor: Tensor) -> Span:
        # By now the cache holds this pass's tokens too.
        end = self.queries if self.cache is None else max(int(self.cache.get_seq_length()), self.queries)
        self.cache = None
        if end == self.queries or self.prompt_length is None:
            self.prompt_length = end
        keys = tensor.shape[-1] if self.site == "pattern" else tensor.shape[1]
        cross = self.layer.stack == "cross"
        keys_end = keys if cross else end
        first_key = max(keys_end - keys, 0)  # a sliding window has dropped the keys before it
        new_start = end - self.queries
        if self.site not in ("k", "v"):
            return Span(new_start, new_start, first_key, end, keys_end, self.prompt_length)
        if cross:
            return Span(0, 0, 0, keys, keys, keys)
        return Span(first_key, new_start, first_key, end, end, self.prompt_length)
