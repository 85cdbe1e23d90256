"""Varied text that a causal model writes itself, from short openings in many styles."""

import random
import textwrap
from importlib.resources import files

import torch

from manyheads.data.tokenizing import Tokenizing
from manyheads.models.generating import sampled_text
from manyheads.models.team import dealt, gathered

_MOST_AT_ONCE = 16384  # tokens
_MOST_CACHE_BYTES = 5 * 2**28
_WRAPPED_SHARE = 0.3


def own_text(tokenizing: Tokenizing, tokens: int, context: int, seed: int) -> list[list[int]]:
    """Windows of `context` tokens."""
    subject, chance = tokenizing.subject, random.Random(seed)
    lines = files("manyheads.data").joinpath("openings.txt").read_text(encoding="utf-8").splitlines()
    chance.shuffle(lines)
    openings = [
        tokenizing.habitual(tokenizing.bare(lines[row % len(lines)]))
        for row in range(max(1, tokens // context))
    ]
    cache_bytes = sum(8 * layer.kv_heads * layer.d_head for layer in subject.layers)
    at_once = max(1, min(_MOST_AT_ONCE, _MOST_CACHE_BYTES // max(1, cache_bytes)) // context)
    draws = torch.rand(len(openings), context, generator=torch.Generator().manual_seed(seed))
    own = list(dealt(openings))
    written: dict[int, list[int]] = {}
    for start in range(0, len(own), at_once):
        rows = own[start : start + at_once]
        written.update(
            zip(rows, sampled_text(subject, [openings[row] for row in rows], draws[rows]), strict=True)
        )
    windows = [window for _, window in sorted(pair for each in gathered(written) for pair in each.items())]
    return [
        _wrapped(tokenizing, window, chance) if chance.random() < _WRAPPED_SHARE else window
        for window in windows
    ]


def _wrapped(tokenizing: Tokenizing, window: list[int], chance: random.Random) -> list[int]:
    """Hard-wrapped, as mail, manuals and plain-text books are. Models read such text with heads that count a
    line's length, and hardly ever write it unprompted."""
    width = chance.randint(60, 80)
    lines = tokenizing.tokenizer.decode(window).split("\n")
    ids = tokenizing.habitual(tokenizing.bare("\n".join(textwrap.fill(line, width) for line in lines)))
    return ids[: len(window)] if len(ids) >= len(window) else window
