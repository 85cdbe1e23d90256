"""Make a model's and a user's strings show as what they are."""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from manyheads.heads import HeadId

_SYMBOLS = {"\n": "↵", "\r": "␍", "\t": "⇥"}
_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# Inside a word or an emoji these are spelling, not controls.
_JOINERS = "\u200c\u200d"
_DIGITS = 4


def visible(text: str) -> str:
    """Spell out line breaks, direction controls and other characters that act in place of showing."""
    if text.isprintable():
        return text

    def shown(index: int, character: str) -> str:
        if character in _JOINERS and 0 < index < len(text) - 1:
            return character
        if unicodedata.category(character) in _UNSEEN:
            return _SYMBOLS.get(character, f"⟨U+{ord(character):04X}⟩")
        return character

    return "".join(shown(index, character) for index, character in enumerate(text))


def displayable(value: Any) -> Any:
    """Nested data as JSON's types, with strings made visible and floats cut to the digits that are shown."""
    if isinstance(value, str | HeadId):
        return visible(str(value))
    if is_dataclass(value):
        return displayable(vars(value))
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}") if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {visible(key): displayable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [displayable(item) for item in value]
    return value
