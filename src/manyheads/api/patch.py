"""`manyheads.patch`."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from manyheads.api.capture import checked_site, layers_and_heads
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId, parse_head
from manyheads.models.hooks.positions import Span, add_head_hook
from manyheads.models.hooks.sites import Site, uncompiled

Change = Tensor | float | Callable[[Tensor], Tensor]
Positions = int | Sequence[int] | slice | Tensor | None


@contextmanager
def patch(
    model: Any, changes: Mapping[str, Change], site: str = "z", *, positions: Positions = None
) -> Iterator[None]:
    """Change heads' tensors at `site` for as long as the context lasts.

    A tensor replaces the head's own, a number scales it, and a function maps it. `positions` limits the change to an
    index, a list, a slice or a boolean mask of [batch, position]. Positions count from the first token, also inside
    `generate`, and negative ones count back from the end of the prompt.
    """
    if not isinstance(changes, Mapping):
        raise ManyheadsError(
            "patch takes a mapping such as {'L5H5': 0.5}, with a tensor, a number or a function for each head; "
            "to switch a list of heads off, use mask"
        )
    layers, heads = layers_and_heads(model, list(changes))
    if len(heads) < len(changes):
        raise ManyheadsError("one head is named twice, in different spellings; give each head one change")
    selection = _checked_positions(positions)
    where = checked_site(site)
    patches = {
        parse_head(name): _Patch(f"the {site} of {parse_head(name)}", where, change, selection)
        for name, change in changes.items()
    }

    def apply(head: HeadId, tensor: Tensor, span: Span) -> Tensor:
        return patches[head].apply(tensor, span)

    with uncompiled(model), add_head_hook(layers, patches, where, apply):
        yield
    for head_patch in patches.values():
        head_patch.require_used()


def _checked_positions(positions: Any) -> list[int] | slice | Tensor | None:
    if positions is None or (isinstance(positions, slice) and (positions.step or 1) > 0):
        return positions
    try:
        given = torch.as_tensor(positions)
        if given.dtype == torch.bool and given.ndim in (1, 2):
            return torch.atleast_2d(given)
        return [operator.index(position) for position in torch.atleast_1d(given).tolist()]
    except (TypeError, ValueError, RuntimeError):
        raise ManyheadsError(
            "positions is an index, a list of indices, a slice, or a boolean mask of [batch, position]; "
            f"it cannot be {positions!r}"
        ) from None


@dataclass
class _Patch:
    """One head's change. Tensors are [batch, position, width], where a pattern's positions are its queries."""

    name: str
    site: Site
    change: Any
    positions: list[int] | slice | Tensor | None
    lengths: set[int] = field(default_factory=set)  # of the sequence, at each pass so far

    def __post_init__(self) -> None:
        is_number = isinstance(self.change, Real) and not isinstance(self.change, bool)
        if is_number and math.isfinite(self.change):
            self.change = torch.tensor(float(self.change))
        elif not (isinstance(self.change, Tensor) or callable(self.change)):
            raise ManyheadsError(
                f"{self.name} can be patched with a tensor, a finite number or a function, not with {self.change!r}"
            )

    def apply(self, own: Tensor, span: Span) -> Tensor:
        index = torch.arange(span.start, span.start + own.shape[1], device=own.device)
        chosen = self._chosen(index, span, len(own))
        if not isinstance(self.change, Tensor):
            new = self._mapped(own)
        elif self.change.ndim == 0:
            new = own * self.change.to(own.device)
        else:
            new, covered = self._replacement(own, index, span)
            # A generation outgrows the tensor, and its new positions are left alone. A first pass must fit.
            if not self.lengths and (chosen & ~covered & (index < span.end)).any():
                raise self._misfit(own, "it has too few positions")
            chosen = chosen & covered
        self.lengths.add(span.end)
        return torch.where(chosen[..., None], new.to(own), own)

    def require_used(self) -> None:
        """Refuse positions and rows past the end of the input, unless the input grew as in a generation."""
        if len(self.lengths) != 1:
            return
        [length] = self.lengths
        if isinstance(self.positions, list):
            needed = max(self.positions, default=0) + 1
        elif isinstance(self.positions, slice):
            needed = (self.positions.start or 0) + 1
        elif isinstance(self.positions, Tensor):
            needed = self.positions.shape[1]
        else:
            needed = self.change.shape[-2] if isinstance(self.change, Tensor) and self.change.ndim > 1 else 0
        if needed > length:
            raise ManyheadsError(
                f"the patch of {self.name} reaches position {needed - 1}, but the input had only {length} tokens; "
                "cut the patch to the input"
            )

    def _chosen(self, index: Tensor, span: Span, rows: int) -> Bool[Tensor, "_batch _position"]:
        def absolute(position: int) -> int:
            if position < -span.prompt_length:
                raise ManyheadsError(
                    f"position {position} lies before the input's {span.prompt_length} tokens"
                )
            return position + span.prompt_length if position < 0 else position

        if self.positions is None:
            return torch.ones_like(index, dtype=torch.bool)[None]
        if isinstance(self.positions, Tensor):
            length = self.positions.shape[1]
            if len(self.positions) not in (1, rows) or (not self.lengths and length < span.end):
                raise ManyheadsError(
                    f"the mask of positions has the shape {tuple(self.positions.shape)}, and the input is "
                    f"{(rows, span.end)}; make them equal"
                )
            return self.positions.to(index.device)[:, index.clamp(max=length - 1)] & (index < length)
        if isinstance(self.positions, slice):
            start = absolute(self.positions.start or 0)
            stop = span.end if self.positions.stop is None else absolute(self.positions.stop)
            wanted = list(range(start, stop, self.positions.step or 1))
        else:
            wanted = [absolute(position) for position in self.positions]
        return torch.isin(index, index.new_tensor(wanted))[None]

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
        given = given.view(*[1] * (3 - given.ndim), *given.shape)
        if len(given) not in (1, len(own)):
            raise self._misfit(own, "give a row for each row of the batch, or one for all")
        if self.site == "pattern":
            if not self.lengths and given.shape[2] < span.keys_end:
                raise self._misfit(own, "it has too few keys")
            # Cut to the keys of this pass, or give no weight to later ones.
            beyond = span.first_key + own.shape[2] - given.shape[2]
            given = nn.functional.pad(given, (0, beyond))[..., span.first_key :]
        if given.shape[2] != own.shape[2]:
            raise self._misfit(own, "the last axis must match")
        length = given.shape[1]
        if length == 1:
            return given, torch.ones_like(index, dtype=torch.bool)
        if isinstance(self.positions, list) and length == len(self.positions):
            # It has one row for each of the listed positions.
            listed = [
                position + span.prompt_length if position < 0 else position for position in self.positions
            ]
            if max(listed) >= length:
                matches = index[:, None] == index.new_tensor(listed)
                return given[:, matches.int().argmax(1)], matches.any(1)
        return given[:, index.clamp(max=length - 1)], index < length

    def _misfit(self, own: Tensor, remedy: str) -> ManyheadsError:
        return ManyheadsError(
            f"{self.name} has the shape {tuple(own.shape)}, and its patch has {tuple(self.change.shape)}; {remedy}"
        )
