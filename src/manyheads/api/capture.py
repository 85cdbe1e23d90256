"""`manyheads.capture`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.loading.opening import unwrap
from manyheads.models.discovery import find_layers
from manyheads.models.hooks.attached import user_context
from manyheads.models.hooks.nodes import HEAD_SITES, SQUARE_SITES, Nodes, node_name
from manyheads.models.hooks.positions import Span

SITES = ("q", "k", "v", "pattern", "z")  # what a head gives unless others are named

Value = TypeVar("Value")


class _NotHeldError(ManyheadsError, KeyError, AttributeError):
    """It is all three so that `in`, `get` and `hasattr` work as they do on any mapping or object."""

    __str__ = ManyheadsError.__str__


class ByName(Mapping[str, Value], Generic[Value]):
    """A mapping whose keys are the names of nodes, in any of their spellings."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Value:
        try:
            return self._values[node_name(name)]
        except (KeyError, ManyheadsError):
            raise _NotHeldError(f"there is no {name!r} here; choose from {self._listed()}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<by name: {self._listed()}>"

    def _listed(self) -> str:
        ids = list(self)
        return ", ".join(ids if len(ids) <= 8 else [*ids[:4], "...", ids[-1]])


class Captured:
    """One node's tensors from the latest sequence. The steps of a generation are joined by position."""

    def __init__(self, name: str, sites: Sequence[str]) -> None:
        self.id = name
        self._steps: dict[str, list[tuple[Span, Tensor]]] = {site: [] for site in sites}

    @property
    def q_unrotated(self) -> Float[Tensor, "batch position d_head"]:
        """The queries, after QK-norm and before RoPE."""
        return self._joined("q_unrotated")

    @property
    def k_unrotated(self) -> Float[Tensor, "batch position d_head"]:
        """The keys, after QK-norm and before RoPE."""
        return self._joined("k_unrotated")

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
    def scores(self) -> Float[Tensor, "batch query key"]:
        """What enters the softmax, before the mask."""
        return self._joined("scores")

    @property
    def pattern(self) -> Float[Tensor, "batch query key"]:
        return self._joined("pattern")

    @property
    def z(self) -> Float[Tensor, "batch position d_head"]:
        """The head's output, before `W_O`."""
        return self._joined("z")

    @property
    def output(self) -> Float[Tensor, "batch position d_model"]:
        """A head's `z` times `W_O`, or an MLP's output."""
        return self._joined("output")

    @property
    def residual(self) -> Float[Tensor, "batch position d_model"]:
        """The stream as it enters the layer."""
        return self._joined("residual")

    def __repr__(self) -> str:
        return f"<{self.id}: {', '.join(self._steps)}>"

    def _add(self, site: str, span: Span, tensor: Tensor) -> None:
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

    def _joined(self, site: str) -> Tensor:
        if site not in self._steps:
            raise _NotHeldError(f"{site} was not captured; add it to sites={list(self._steps)}")
        steps = self._steps[site]
        if not steps:
            raise _NotHeldError(f"{self.id} has not run yet; call the model inside the `with` block")
        last_span, last = steps[-1]
        width = last_span.keys_end if site in SQUARE_SITES else last.shape[-1]
        shape = len(last), last_span.end, width
        if len(steps) == 1 and last.shape == shape:
            return last  # the very tensor that the model used, so that gradients reach it
        # NaN is left only at positions that were already in the cache when the capture began.
        joined = last.new_full(shape, torch.nan)
        for span, tensor in steps:
            tensor = tensor[:, : span.end - span.start]
            if site in SQUARE_SITES:
                # A key that a step did not have gets no attention from it, and no score.
                missing = span.first_key, width - span.first_key - tensor.shape[-1]
                tensor = nn.functional.pad(tensor, missing, value=0 if site == "pattern" else torch.nan)
            joined[:, span.start : span.start + tensor.shape[1]] = tensor
        return joined


def _first_rows(tensor: Tensor, count: int) -> Tensor:
    """A copy where it is shorter, so that the rest is freed."""
    return tensor if count >= tensor.shape[1] else tensor[:, :count].clone()


def checked_site(site: object) -> str:
    if site not in (*HEAD_SITES, "residual"):
        raise ManyheadsError(f"{site!r} is not a site; choose from {', '.join(HEAD_SITES)}, residual")
    return str(site)


def nodes_of(model: Any) -> Nodes:
    if not isinstance(model, nn.Module):
        raise ManyheadsError(
            f"hooks go on a loaded transformers model, not on a {type(model).__name__}; load it with manyheads.load"
        )
    return Nodes(find_layers(unwrap(model)))


def sites_by_node(nodes: Nodes, names: Sequence[str], sites: Sequence[str]) -> dict[str, Sequence[str]]:
    """A head has those of `sites` that heads have. An MLP and a stream have one site each, which need not be named."""
    head_sites = [site for site in sites if site in HEAD_SITES]
    wanted: dict[str, Sequence[str]] = {
        name: head_sites if name in nodes.heads else nodes.sites(name) for name in names
    }
    for name, own in wanted.items():
        if not own:
            raise ManyheadsError(f"{name} is a head, and has no residual; name the layer for that, as in L4")
    return wanted


def require_sites_used(sites: Sequence[str], wanted: Mapping[str, Sequence[str]]) -> None:
    for site in sites:
        if wanted and not any(site in own for own in wanted.values()):
            owner = "a layer, as in L4" if site == "residual" else "a head, as in L5H5"
            raise ManyheadsError(f"none of {', '.join(wanted)} has the site {site}; name {owner}")


@contextmanager
def capture(
    model: Any, heads: str | Iterable[str] | None = None, sites: str | Iterable[str] | None = None
) -> Iterator[Mapping[str, Captured]]:
    """Keep the tensors of these heads (`L5H5`), MLPs (`MLP3`) and residual streams (`L4`) while the model runs.

    A head gives `q`, `k`, `v`, `pattern` and `z`, or the `sites` named, among which may also be `scores`, `output`,
    `q_unrotated` and `k_unrotated`. An MLP gives `output`, and a stream `residual`. `scores` and `pattern` are
    [batch, query, key], and the others are [batch, position, width].
    """
    named = [checked_site(site) for site in dict.fromkeys([sites] if isinstance(sites, str) else sites or ())]
    nodes = nodes_of(model)
    if heads is None:
        every = *nodes.heads, *nodes.mlps, *nodes.streams
        names = [name for name in every if set(nodes.sites(name)) & set(named or SITES)] or nodes.named(
            ["L0"]
        )
    else:
        names = nodes.named(re.findall(r"[^\s,;]+", heads) if isinstance(heads, str) else heads)
    wanted = sites_by_node(nodes, names, named or SITES)
    require_sites_used(named, wanted)
    captured = {name: Captured(name, own) for name, own in wanted.items()}
    dtype = unwrap(model).dtype

    def keep(name: str, site: str, tensor: Tensor, span: Span) -> Tensor | None:
        # A copy, since a view would keep the other heads' memory alive.
        own = tensor.to(dtype if site == "pattern" else tensor.dtype, copy=True)
        captured[name]._add(site, span, own)
        if not own.requires_grad:
            return None
        # The model goes on from the copy, which therefore gets a gradient.
        own.retain_grad()
        return own

    with user_context("capture", model, unwrap(model)), nodes.hooked(wanted, keep):
        yield ByName(captured)
