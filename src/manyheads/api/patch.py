"""`manyheads.patch`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.api.capture import checked_site, nodes_of, require_sites_used, sites_by_node
from manyheads.errors import ManyheadsError
from manyheads.loading.opening import unwrap
from manyheads.models.hooks.attached import user_context
from manyheads.models.hooks.nodes import SQUARE_SITES
from manyheads.models.hooks.positions import Span
from manyheads.models.hooks.selection import Selection, for_each_row

Change = Tensor | float | Callable[[Tensor], Tensor]
Positions = int | Sequence[int] | slice | Tensor | None


@contextmanager
def patch(
    model: Any, changes: Mapping[str, Change], site: str | None = None, *, positions: Positions = None
) -> Iterator[None]:
    """Change the tensors of heads (`L5H5`), MLPs (`MLP3`) and residual streams (`L4`) while the context lasts.

    A tensor replaces the node's own, a number scales it, and a function maps it. A head is changed at `z`, unless
    `site` names another. `positions` limits the change to an index, a list, a slice, a tensor with an index for each
    row, or a boolean mask of [batch, position]. Positions count from the first token, also inside `generate`, and
    negative ones count back from the end of the prompt.
    """
    if not isinstance(changes, Mapping):
        raise ManyheadsError(
            "patch takes a mapping such as {'L5H5': 0.5}, with a tensor, a number or a function for each head; "
            "to switch a list of heads off, use mask"
        )
    nodes = nodes_of(model)
    names = nodes.named(changes)
    if len(set(names)) < len(names):
        raise ManyheadsError("one node is named twice, in different spellings; give each node one change")
    named = [] if site is None else [checked_site(site)]
    wanted = sites_by_node(nodes, names, named or ["z"])
    require_sites_used(named, wanted)
    selection = Selection.of(positions)
    patches = {
        name: _Patch(name, wanted[name][0], change, selection)
        for name, change in zip(names, changes.values(), strict=True)
    }

    def apply(name: str, _: str, tensor: Tensor, span: Span) -> Tensor:
        return patches[name].apply(tensor, span)

    with user_context("patch", model, unwrap(model)), nodes.hooked(wanted, apply):
        yield
    for node_patch in patches.values():
        node_patch.require_used()


@dataclass
class _Patch:
    """One node's change. Tensors are [batch, position, width], where a pattern's positions are its queries."""

    node: str
    site: str
    change: Any
    selection: Selection
    lengths: set[int] = field(default_factory=set)  # of the sequence, at each pass so far

    def __post_init__(self) -> None:
        is_number = isinstance(self.change, Real) and not isinstance(self.change, bool)
        if is_number and math.isfinite(self.change):
            self.change = torch.tensor(float(self.change))
        elif not (isinstance(self.change, Tensor) or callable(self.change)):
            raise ManyheadsError(
                f"{self.name} can be patched with a tensor, a finite number or a function, not with {self.change!r}"
            )

    @property
    def name(self) -> str:
        return f"the {self.site} of {self.node}"

    def apply(self, own: Tensor, span: Span) -> Tensor:
        if not self.lengths:
            self.selection.require_covers(span)
        index = torch.arange(span.start, span.start + own.shape[1], device=own.device)
        chosen = self.selection.chosen(index, span, len(own))
        if not isinstance(self.change, Tensor):
            new = self._mapped(own)
        elif self.change.ndim == 0:
            new = own * self.change.to(own.device)
        else:
            new, covered = self._replacement(own, index, span)
            chosen = chosen & covered
        self.lengths.add(max(span.end, span.prompt_length))
        return torch.where(chosen[..., None], new.to(own), own)

    def require_used(self) -> None:
        """Refuse positions and rows past the end of the input, unless the input grew as in a generation."""
        if len(self.lengths) != 1:
            return
        [length] = self.lengths
        needed = self.selection.reach
        if needed is None:
            needed = self.change.shape[-2] if isinstance(self.change, Tensor) and self.change.ndim > 1 else 0
        if needed > length:
            raise ManyheadsError(
                f"the patch of {self.name} reaches position {needed - 1}, but the input had only {length} tokens; "
                "cut the patch to the input"
            )

    def _mapped(self, own: Tensor) -> Tensor:
        new = self.change(own.clone())  # the function may write into what it is given
        if not isinstance(new, Tensor) or new.shape != own.shape:
            found = f"the shape {tuple(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
            raise ManyheadsError(
                f"the function for {self.name} returned {found}; return a tensor of the shape {tuple(own.shape)}"
            )
        return new

    def _replacement(self, own: Tensor, index: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        """The given tensor's rows at these positions, and which of the positions it has."""
        given = self.change.to(own.device)
        if given.ndim > 3:
            raise self._misfit(own, "give one head's tensor")
        if given.ndim == 2 and self.selection.one_a_row:
            given = given[:, None]  # a vector for each row, as `z[rows, last]` is
        given = given.view(*[1] * (3 - given.ndim), *given.shape)
        given = for_each_row(given, span, len(own), f"the patch of {self.name}")
        if self.site in SQUARE_SITES:
            given = self._with_these_keys(given, own, span)
        if given.shape[2] != own.shape[2]:
            raise self._misfit(own, "the last axis must match")
        new, covered = self._at_positions(given, own, index, span)
        # A score that is NaN was never computed, as in a captured generation.
        return (torch.where(new.isnan(), own, new) if self.site == "scores" else new), covered

    def _with_these_keys(self, given: Tensor, own: Tensor, span: Span) -> Tensor:
        """Cut to the keys of this pass. Later keys get no weight in a pattern, and keep their own scores."""
        needed = span.keys_end if span.keys_end != span.end else span.prompt_length
        if not self.lengths and given.shape[2] < needed:
            raise self._misfit(own, "it has too few keys")
        beyond = span.first_key + own.shape[2] - given.shape[2]
        filling = 0 if self.site == "pattern" else torch.nan
        return nn.functional.pad(given, (0, beyond), value=filling)[..., span.first_key :]

    def _at_positions(self, given: Tensor, own: Tensor, index: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        length, rows = given.shape[1], len(own)
        if length == 1:
            return given, torch.ones_like(index, dtype=torch.bool)
        if self.selection.listed is not None and length == self.selection.listed.shape[1]:
            listed = self.selection.indices(span, rows).to(own.device)
            if listed.max() >= length:  # it has one row for each of the listed positions
                matches = listed[:, None] == index[:, None]
                places = matches.int().argmax(-1)[..., None].expand(rows, -1, -1)
                return given.expand(rows, -1, -1).take_along_dim(places, 1), matches.any(-1)
        # A generation outgrows the tensor, and its new positions are left alone. The first prompt must fit.
        if not self.lengths and length < span.prompt_length:
            beyond = torch.arange(length, span.prompt_length, device=own.device)
            if self.selection.chosen(beyond, span, rows).any():
                raise self._misfit(own, "it has too few positions")
        return given[:, index.clamp(max=length - 1)], index < length

    def _misfit(self, own: Tensor, remedy: str) -> ManyheadsError:
        return ManyheadsError(
            f"{self.name} has the shape {tuple(own.shape)}, and its patch has {tuple(self.change.shape)}; {remedy}"
        )
