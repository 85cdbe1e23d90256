"""The windows that each KV head may have, and how much cache each of them holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from manyheads.errors import ManyheadsError
from manyheads.models.layers import Layer
from manyheads.models.windows import SINK_TOKENS, layer_windows, set_windows

Window = int | None  # None is the whole context
Windows = dict[Layer, list[Window]]  # one for each KV head
Choice = Int[Tensor, " kv_heads"]  # for every KV head of the model, the index of its option

# A window's share of the cache is larger in a shorter text. So that a prompt which leaves room for an answer does
# not take much more than was asked for, its share is limited too.
_ANSWER_TOKENS = 256
_PROMPT_EXCESS = 0.03
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Options:
    """Every KV head has the same number of options, in rising order, and the last one leaves it as it is.

    That last window also stands in for each length that would not shrink the head's cache.
    """

    windows: dict[Layer, list[list[Window]]]  # for each KV head, its options
    # Each option's share of the model's present cache: after the whole context, and after a prompt.
    shares: Float[Tensor, "kv_heads options"]
    prompt_shares: Float[Tensor, "kv_heads options"]

    @classmethod
    def of(cls, layers: Sequence[Layer], context: int, ladder: Sequence[float]) -> "Options":
        lengths = sorted({max(1, round(share * context)) for share in ladder})
        windows = {
            layer: [_options(layer, present, lengths, context) for present in layer_windows(layer)]
            for layer in layers
        }
        prompt = context - min(_ANSWER_TOKENS, context // 4)
        return cls(windows, _shares(windows, context), _shares(windows, prompt))

    def unchanged(self) -> Choice:
        kv_heads, options = self.shares.shape
        return torch.full((kv_heads,), options - 1)

    def least_share(self) -> float:
        """The smallest budget that can be met, rounded up to a whole percent."""
        least = max(self.shares[:, 0].sum().item(), self.prompt_shares[:, 0].sum().item() - _PROMPT_EXCESS)
        return min(1.0, math.floor(100 * least + 1) / 100)

    def share(self, choice: Choice) -> float:
        return self.shares.gather(1, choice[:, None]).sum().item()

    def fits(self, choice: Choice, share: float) -> bool:
        # The first head's move to the option that it has already changes nothing.
        return bool(self.fitting_moves(choice, share)[0, choice[0]])

    def fitting_moves(self, choice: Choice, share: float) -> Bool[Tensor, "kv_heads options"]:
        """Whether the cache would be within `share` if one KV head took another option."""
        fitting = torch.ones_like(self.shares, dtype=torch.bool)
        for shares, limit in ((self.shares, share), (self.prompt_shares, share + _PROMPT_EXCESS)):
            held = shares.gather(1, choice[:, None])
            fitting &= held.sum() - held + shares <= limit + _ROUNDING
        return fitting

    def require_reachable(self, share: float | None, context: int) -> None:
        reason = f"every KV head keeps the first {SINK_TOKENS} tokens and a recent window"
        if self.least_share() == 1:
            raise ManyheadsError(
                f"no window would make the cache smaller at {context:,} tokens, since {reason}; "
                "give a longer --context"
            )
        if share is not None and share < self.least_share():
            raise ManyheadsError(
                f"cannot keep only {100 * share:g}% of the cache at {context:,} tokens, since {reason}; "
                f"the least is --cache {self.least_share():.0%}"
            )

    def chosen(self, choice: Choice) -> Windows:
        indices = iter(choice.tolist())
        return {layer: [own[next(indices)] for own in heads] for layer, heads in self.windows.items()}


def install(windows: Windows) -> None:
    for layer, own in windows.items():
        set_windows(layer, own)


def _cached_tokens(layer: Layer, window: Window, tokens: int) -> int:
    """What one KV head holds after reading `tokens`. The layer's own sliding window, if any, applies on top."""
    limits = [tokens, layer.sliding_window, None if window is None else SINK_TOKENS + window]
    return min(limit for limit in limits if limit is not None)


def _options(layer: Layer, present: Window, lengths: Sequence[int], context: int) -> list[Window]:
    held = _cached_tokens(layer, present, context)
    shorter = [length if _cached_tokens(layer, length, context) < held else present for length in lengths]
    return [*shorter, present]


def _shares(windows: dict[Layer, list[list[Window]]], tokens: int) -> Float[Tensor, "kv_heads options"]:
    values = [
        [layer.d_head * _cached_tokens(layer, window, tokens) for window in own]
        for layer, heads in windows.items()
        for own in heads
    ]
    sizes = torch.tensor(values, dtype=torch.float64)
    return sizes / sizes[:, -1].sum()
