"""The positions that a patch applies to, from the forms in which a user gives them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from manyheads.errors import ManyheadsError
from manyheads.models.hooks.positions import Span


@dataclass(frozen=True)
class Selection:
    """At most one of the first three is given. With none, every position is chosen."""

    stretch: slice | None = None
    mask: Tensor | None = None  # [batch or 1, position]
    listed: Tensor | None = None  # [batch or 1, count], of indices
    one_a_row: bool = False  # `listed` was given as one index for each row

    @classmethod
    def of(cls, positions: Any) -> "Selection":
        if positions is None or (isinstance(positions, slice) and (positions.step or 1) > 0):
            return cls(positions)
        try:
            given = torch.as_tensor(positions)
        except (TypeError, ValueError, RuntimeError):
            given = None
        if given is None or given.ndim > 2 or (given.is_floating_point() and given.numel()):
            raise ManyheadsError(
                "positions is an index, a list of indices, a slice, a tensor with an index for each row, or a "
                f"boolean mask of [batch, position]; it cannot be {positions!r}"
            )
        if given.dtype == torch.bool and given.ndim:
            return cls(mask=torch.atleast_2d(given))
        if given.ndim == 1 and isinstance(positions, Tensor | np.ndarray):
            return cls(listed=given.long()[:, None], one_a_row=True)
        return cls(listed=torch.atleast_2d(given.long()))

    @property
    def reach(self) -> int | None:
        """How many tokens an input must have. None where every position is chosen."""
        if self.listed is not None:
            return int(self.listed.max()) + 1 if self.listed.numel() else 0
        if self.mask is not None:
            return self.mask.shape[1]
        return None if self.stretch is None else (self.stretch.start or 0) + 1

    def chosen(
        self, index: Int[Tensor, " position"], span: Span, rows: int
    ) -> Bool[Tensor, "_batch position"]:
        """Which of a pass's positions are chosen."""
        if self.listed is not None:
            return (self.indices(span, rows).to(index.device)[:, None] == index[:, None]).any(-1)
        if self.mask is not None:
            mask = for_each_row(self.mask, span, rows, "the mask of positions").to(index.device)
            return mask[:, index.clamp(max=mask.shape[1] - 1)] & (index < mask.shape[1])
        if self.stretch is None:
            return torch.ones_like(index, dtype=torch.bool)[None]
        last = max(span.end, span.prompt_length)
        ends = self.stretch.start or 0, last if self.stretch.stop is None else self.stretch.stop
        start, stop = _absolute(torch.tensor(ends), span).tolist()
        return ((index >= start) & (index < stop) & ((index - start) % (self.stretch.step or 1) == 0))[None]

    def indices(self, span: Span, rows: int) -> Int[Tensor, "_batch _count"]:
        """The listed positions, counted from the first token."""
        assert self.listed is not None
        remedy = "; for the same positions in every row, give a list" if self.one_a_row else ""
        return _absolute(for_each_row(self.listed, span, rows, "the tensor of positions", remedy), span)

    def require_covers(self, span: Span) -> None:
        if self.mask is not None and self.mask.shape[1] < span.prompt_length:
            raise ManyheadsError(
                f"the mask of positions has the shape {tuple(self.mask.shape)}, and the input is "
                f"{(span.prompts, span.prompt_length)}; make them equal"
            )


def for_each_row(given: Tensor, span: Span, rows: int, what: str, remedy: str = "") -> Tensor:
    """A tensor with one row for all, or with one for each prompt, which each of its beams then gets."""
    if len(given) not in (1, span.prompts, rows):
        raise ManyheadsError(
            f"{what} has {len(given)} rows, and the batch has {span.prompts}; give a row for each, or one for "
            f"all{remedy}"
        )
    return given if len(given) in (1, rows) else given.repeat_interleave(rows // len(given), 0)


def _absolute(positions: Tensor, span: Span) -> Tensor:
    if (positions < -span.prompt_length).any():
        raise ManyheadsError(
            f"position {int(positions.min())} lies before the input's {span.prompt_length} tokens"
        )
    return torch.where(positions < 0, positions + span.prompt_length, positions)
