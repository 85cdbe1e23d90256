"""What each KV head may keep, and how much of the cache that would be."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from itertools import product

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from manyheads.edit.windowing.settings import WindowSettings
from manyheads.errors import ManyheadsError
from manyheads.plan import FIRST_TOKENS, Keep, LayerPlan, Plan

Choice = Int[Tensor, " kv_heads"]  # for every KV head of the model, the index of its option

# A window's share of the cache is larger in a shorter text. So that a prompt which leaves room for an answer does
# not take much more than was asked for, its share is limited too.
_ANSWER_TOKENS = 256
_PROMPT_EXCESS = 0.03
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Options:
    """All KV heads choose from one list. Each may stay as it is, or take an option that makes its cache smaller."""

    present: Plan
    context: int
    keeps: list[Keep]
    allowed: Bool[Tensor, "kv_heads options"]
    # Each option's share of the present cache: after the whole context, and after a prompt.
    shares: Float[Tensor, "2 kv_heads options"]
    fixed: Float[Tensor, " 2"]  # the share of the layers that have no heads

    @classmethod
    def of(cls, present: Plan, context: int, widths: Collection[int], settings: WindowSettings) -> "Options":
        """`widths` are the bits that the far past may have, where 0 drops it."""
        offered = _offered(context, widths, settings)
        held = [keep for layer in present.layers for keep in layer.keeps]
        keeps = list(dict.fromkeys([*offered, *held]))
        lengths = context, context - min(_ANSWER_TOKENS, context // 4)

        @cache
        def sizes(layer: LayerPlan) -> list[list[int]]:
            return [[layer.head_bytes(keep, tokens) for keep in keeps] for tokens in lengths]

        by_head = [sizes(layer) for layer in present.layers for _ in layer.keeps]
        totals = torch.tensor([present.cache_bytes(tokens) for tokens in lengths], dtype=torch.float64)
        shares = torch.tensor(by_head, dtype=torch.float64).transpose(0, 1) / totals[:, None, None]
        unchanged = torch.tensor([keeps.index(keep) for keep in held])[:, None]
        is_smaller = shares[0] < shares[0].gather(1, unchanged)
        allowed = (is_smaller & (torch.arange(len(keeps)) < len(offered))).scatter(1, unchanged, True)
        fixed = 1 - shares.gather(2, unchanged.expand(2, -1, -1)).sum((1, 2))
        return cls(present, context, keeps, allowed, shares, fixed)

    @property
    def windows(self) -> list[int]:
        return sorted({keep.window for keep in self.keeps if keep.window})

    @property
    def has_bits(self) -> bool:
        return any(keep.bits for keep in self.keeps)

    def unchanged(self) -> Choice:
        return torch.tensor([self.keeps.index(keep) for layer in self.present.layers for keep in layer.keeps])

    def plan(self, choice: Choice) -> Plan:
        return self.present.with_keeps([self.keeps[option] for option in choice.tolist()])

    def totals(self, choice: Choice) -> Float[Tensor, " 2"]:
        return self.fixed + self.shares[:, torch.arange(len(choice)), choice].sum(1)

    def share(self, choice: Choice) -> float:
        return self.totals(choice)[0].item()

    def room(self, choice: Choice, share: float) -> Float[Tensor, " 2"]:
        """What is left of a budget of `share`, at the context and for a prompt."""
        return self.fixed.new_tensor([share, share + _PROMPT_EXCESS]) + _ROUNDING - self.totals(choice)

    def fits(self, choice: Choice, share: float) -> bool:
        return bool((self.room(choice, share) >= 0).all())

    def growth(self, choice: Choice) -> Float[Tensor, "2 kv_heads options"]:
        """What the shares would rise by if one KV head took another option."""
        return self.shares - self.shares[:, torch.arange(len(choice)), choice, None]

    def least_share(self) -> float:
        """The smallest budget that can be met, rounded up to a whole percent."""
        smallest = self.shares[0].masked_fill(~self.allowed, torch.inf).argmin(1)
        return min(1.0, math.floor(100 * -self.room(smallest, 0).min().item() + 1) / 100)

    def require_reachable(self, share: float | None) -> None:
        reason = f"every KV head keeps the first {FIRST_TOKENS} tokens and a recent window"
        if all(keep.bits or not keep.window for keep in self.keeps):
            reason += ", and --bits has no 0"
        if self.least_share() == 1:
            raise ManyheadsError(
                f"no window would make the cache smaller at {self.context:,} tokens, since {reason}; "
                "give a longer --context"
            )
        if share is not None and share < self.least_share():
            raise ManyheadsError(
                f"cannot keep only {100 * share:g}% of the cache at {self.context:,} tokens, since {reason}; "
                f"the least is --cache {self.least_share():.0%}"
            )


def _offered(context: int, widths: Collection[int], settings: WindowSettings) -> list[Keep]:
    pairs: list[tuple[int, int] | None] = [
        (key, value) for key, value in product(widths, widths) if key and value
    ]
    lengths = [share * context for share in settings.ladder]
    if pairs:
        lengths = [window * min(1, context / settings.full_windows_from) for window in settings.windows]
    if 0 in widths:
        pairs.append(None)
    return [
        Keep(window, bits)
        for window in sorted({max(1, round(length)) for length in lengths})
        for bits in pairs
    ]
