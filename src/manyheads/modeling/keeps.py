"""What a KV head keeps, and how much room that takes. This needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

FIRST_TOKENS = 4  # every head keeps these exactly, since most heads park their spare attention there
SPARE_TOKENS = 16  # exact tokens that are held beyond the window, so that a cache can be cropped by as many
WIDTHS = (1, 2, 3, 4, 5, 6, 8)  # the bits that a rounded number can have


@dataclass(frozen=True)
class Keep:
    """A query reads the first tokens and the last `window` exactly, its own included. It reads all others from
    keys and values that are rounded to `bits`, or without `bits` not at all."""

    window: int | None = None  # None keeps every token exactly
    bits: tuple[int, int] | None = None  # of a key, and of a value

    def __post_init__(self) -> None:
        if self.window is not None and not (type(self.window) is int and self.window > 0):
            raise ValueError(f"windows are counts of tokens, not {self.window!r}")
        if self.bits is not None and not (self.window and len(self.bits) == 2 and {*self.bits} <= {*WIDTHS}):
            raise ValueError(f"bits come with a window, as two of {WIDTHS}, not as {self.bits!r}")

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> tuple["Keep", ...]:
        """One for each KV head of a layer's entry in the record."""
        unset = [None] * len(set(entry["kv_of_head"]))
        windows, bits = entry.get("windows") or unset, entry.get("bits") or unset
        if not len(windows) == len(bits) == len(unset):
            raise ValueError("windows and bits must have one entry for each KV head")
        return tuple(cls(window, pair and tuple(pair)) for window, pair in zip(windows, bits, strict=True))

    @property
    def spare(self) -> int:
        """Fewer for the shortest windows, which serve contexts so short that all spare tokens would be most of them."""
        return min(SPARE_TOKENS, 4 * (self.window or 0))

    def exact_tokens(self, context: int, sliding_window: int | None = None) -> int:
        visible = min(context, sliding_window or context)
        if self.window is None:
            return visible
        return min(context, FIRST_TOKENS + min(self.window + self.spare, visible))

    def rounded_tokens(self, context: int, sliding_window: int | None = None) -> int:
        """A token is rounded as it arrives, so the recent ones are held in both forms."""
        return min(context, sliding_window or context) if self.bits else 0

    def row_bytes(self, d_head: int) -> int:
        """One token's rounded key and value, each with a scale of one byte."""
        return sum(ceil(d_head * width / 8) + 1 for width in self.bits or ())
