"""`manyheads.capture`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId, parse_head, parse_heads, require_known
from manyheads.loading.opening import unwrap
from manyheads.models.discovery import find_layers
from manyheads.models.hooks.positions import Span, add_head_hook
from manyheads.models.hooks.sites import Site, uncompiled
from manyheads.models.layers import Layer

SITES: tuple[Site, ...] = ("q", "k", "v", "pattern", "z")

Value = TypeVar("Value")


class _NotHeldError(ManyheadsError, KeyError, AttributeError):
    """It is all three so that `in`, `get` and `hasattr` work as they do on any mapping or object."""

    __str__ = ManyheadsError.__str__


class ByHead(Mapping[str, Value], Generic[Value]):
    """A mapping whose keys are head ids, in any of their spellings."""

    def __init__(self, values: Mapping[HeadId, Value]) -> None:
        self._values = values

    def __getitem__(self, head: str) -> Value:
        try:
            return self._values[parse_head(head)]
        except (KeyError, ManyheadsError):
            raise _NotHeldError(f"there is no head {head!r} here; choose from {self._listed()}") from None

    def __iter__(self) -> Iterator[str]:
        return map(str, self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<by head: {self._listed()}>"

    def _listed(self) -> str:
        ids = list(self)
        return ", ".join(ids if len(ids) <= 8 else [*ids[:4], "...", ids[-1]])


class CapturedHead:
    """One head's tensors from the latest sequence. The steps of a generation are joined by position."""

    def __init__(self, head: HeadId, sites: Sequence[Site]) -> None:
        self.id = str(head)
        self._steps: dict[Site, list[tuple[Span, Tensor]]] = {site: [] for site in sites}

    @property
    def q(self) -> Float[Tensor, "batch position d_head"]:
        """The queries, after RoPE and QK-norm."""
        return self._joined("q")

    @property
    def k(self) -> Float[Tensor, "batch position d_head"]:
        """The keys, after RoPE and QK-norm."""
        return self._joined("k")

    @property
    def v(self) -> Float[Tensor, "batch position d_head"]:
        return self._joined("v")

    @property
    def pattern(self) -> Float[Tensor, "batch query key"]:
        return self._joined("pattern")

    @property
    def z(self) -> Float[Tensor, "batch position d_head"]:
        """The head's output, before `W_O`."""
        return self._joined("z")

    def __repr__(self) -> str:
        return f"<{self.id}: {', '.join(self._steps)}>"

    def _add(self, site: Site, span: Span, tensor: Tensor) -> None:
        if self._steps[site] and span.new_start > span.start:
            # The earlier keys and values are known already, and a window may have dropped them since.
            tensor = tensor[:, span.new_start - span.start : span.end - span.start].clone()
            span = replace(span, start=span.new_start)
        # A pass overwrites what was known from its first position on.
        earlier = [
            (old_span, _first_rows(old, span.start - old_span.start))
            for old_span, old in self._steps[site]
            if old_span.start < span.start and len(old) == len(tensor)
        ]
        self._steps[site] = [*earlier, (span, tensor)]

    def _joined(self, site: Site) -> Tensor:
        if site not in self._steps:
            raise _NotHeldError(f"{site} was not captured; add it to sites={list(self._steps)}")
        steps = self._steps[site]
        if not steps:
            raise _NotHeldError(f"{self.id} has not run yet; call the model inside the `with` block")
        last_span, last = steps[-1]
        width = last_span.keys_end if site == "pattern" else last.shape[-1]
        shape = len(last), last_span.end, width
        if len(steps) == 1 and last.shape == shape:
            return last  # the very tensor that the model used, so that gradients reach it
        # NaN is left only at positions that were already in the cache when the capture began.
        joined = last.new_full(shape, torch.nan)
        for span, tensor in steps:
            tensor = tensor[:, : span.end - span.start]
            if site == "pattern":
                tensor = nn.functional.pad(
                    tensor, (span.first_key, width - span.first_key - tensor.shape[-1])
                )
            joined[:, span.start : span.start + tensor.shape[1]] = tensor
        return joined


def _first_rows(tensor: Tensor, count: int) -> Tensor:
    """A copy where it is shorter, so that the rest is freed."""
    return tensor if count >= tensor.shape[1] else tensor[:, :count].clone()


def checked_site(site: object) -> Site:
    if site not in SITES:
        raise ManyheadsError(f"{site!r} is not a site; choose from {', '.join(SITES)}")
    return site


def layers_and_heads(model: Any, heads: str | Iterable[str] | None) -> tuple[list[Layer], list[HeadId]]:
    """A loaded model's layers, and the heads that the user named, or all."""
    if not isinstance(model, nn.Module):
        raise ManyheadsError(
            f"hooks go on a loaded transformers model, not on a {type(model).__name__}; load it with manyheads.load"
        )
    layers = find_layers(unwrap(model))
    known = [head for layer in layers for head in layer.heads]
    chosen = known if heads is None else parse_heads(heads)
    require_known(chosen, known)
    return layers, chosen


@contextmanager
def capture(
    model: Any, heads: str | Iterable[str] | None = None, sites: str | Iterable[str] | None = None
) -> Iterator[Mapping[str, CapturedHead]]:
    """Keep these heads' `q`, `k`, `v`, `pattern` and `z`, or only the `sites` named, while the model runs.

    `seen["L5H5"].pattern` is [batch, query, key], and the others are [batch, position, d_head].
    """
    named = [sites] if isinstance(sites, str) else list(sites or SITES)
    wanted = [checked_site(site) for site in dict.fromkeys(named)]
    layers, chosen = layers_and_heads(model, heads)
    captured = {head: CapturedHead(head, wanted) for head in chosen}
    dtype = unwrap(model).dtype

    def keep(site: Site, head: HeadId, tensor: Tensor, span: Span) -> Tensor | None:
        # A copy, since a view would keep the other heads' memory alive.
        own = tensor.to(dtype if site == "pattern" else tensor.dtype, copy=True)
        captured[head]._add(site, span, own)
        if not own.requires_grad:
            return None
        # The model goes on from the copy, which therefore gets a gradient.
        own.retain_grad()
        return own

    with uncompiled(model), ExitStack() as hooks:
        for site in wanted:
            hooks.enter_context(add_head_hook(layers, captured, site, partial(keep, site)))
        yield ByHead(captured)
