"""Text that a causal model writes itself: more like the user's, and from short openings in many styles."""

import math
import random
import textwrap
from collections.abc import Sequence
from importlib.resources import files
from itertools import cycle, islice

import torch

from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.settings import FitSettings
from manyheads.models.batch import Example
from manyheads.models.generation import sampled_text
from manyheads.runtime.distributed import all_gather, shard

_MOST_AT_ONCE = 16384  # tokens
_MOST_CACHE_BYTES = 3 * 2**29
_OPENING_SHARE = 1 / 8  # of one window


def own_text(
    tokenizing: Tokenizing,
    texts: Sequence[Example],
    tokens: int,
    context: int,
    seed: int,
    settings: FitSettings,
) -> list[list[int]]:
    """Windows of `context` tokens."""
    hooked = tokenizing.hooked
    rng = random.Random(seed)
    count = max(1, tokens // context)
    continued = rng.sample(texts, min(len(texts), round(settings.continued_share * count)))
    lines = files(__package__).joinpath("openings.txt").read_text(encoding="utf-8").splitlines()
    rng.shuffle(lines)
    openings = [example.ids[: math.ceil(_OPENING_SHARE * context) + 1] for example in continued]
    for line in islice(cycle(lines), count - len(continued)):
        openings.append(tokenizing.with_default_specials(tokenizing.token_ids(line)))
    cache_bytes = sum(8 * layer.kv_heads * layer.d_head for layer in hooked.layers)
    at_once = max(1, min(_MOST_AT_ONCE, _MOST_CACHE_BYTES // max(1, cache_bytes)) // context)
    draws = torch.rand(len(openings), context, generator=torch.Generator().manual_seed(seed))
    own = list(shard(openings))
    written: dict[int, list[int]] = {}
    for start in range(0, len(own), at_once):
        rows = own[start : start + at_once]
        sampled = sampled_text(hooked, [openings[row] for row in rows], draws[rows])
        written.update(zip(rows, sampled, strict=True))
    windows = [window for _, window in sorted(pair for part in all_gather(written) for pair in part.items())]
    for row in range(len(continued), count):
        if rng.random() < settings.wrapped_share:
            windows[row] = _wrapped(tokenizing, windows[row], rng)
    return windows


def _wrapped(tokenizing: Tokenizing, window: list[int], rng: random.Random) -> list[int]:
    """Hard-wrapped, as mail, manuals and plain-text books are. Models read such text with heads that count a
    line's length, and hardly ever write it unprompted."""
    width = rng.randint(60, 80)
    lines = tokenizing.tokenizer.decode(window).split("\n")
    wrapped = "\n".join(textwrap.fill(line, width) for line in lines)
    ids = tokenizing.with_default_specials(tokenizing.token_ids(wrapped))
    return ids[: len(window)] if len(ids) >= len(window) else window
