"""Text that a causal model writes itself, which draws out more of what it knows than any one corpus does.

The openings here and in the two text files are model-written. None is a prompt that the report scores.
"""

import math
import random
import re
import textwrap
from collections.abc import Sequence
from importlib.resources import files
from itertools import cycle, islice

import torch

from manyheads.compute.distributed import all_gather, shard
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.settings import FitSettings
from manyheads.models.batch import Example
from manyheads.models.generation import sampled_text
from manyheads.models.model import HookedModel

_MOST_AT_ONCE = 16384  # tokens
_MOST_CACHE_BYTES = 3 * 2**29
_OPENING_SHARE = 1 / 8  # of one passage
_LIST_TOKENS = 40
_REMARK_TOKENS = 20
_NAMES_A_REMARK = 2  # so the commonest names are drawn from
_WORD_STARTS = "Ġ▁"  # how byte-level and SentencePiece vocabularies write a space
_FRAMES = (
    "We know that {} is",
    "Facts about {}:",
    "In short, {} is known for",
    "Think of {}, and you think of",
    "A guide to {}, from",
    "They spoke of {}, the",
    "News from {}:",
    "Q: What is {}? A:",
)


def own_text(
    tokenizing: Tokenizing,
    texts: Sequence[Example],
    tokens: int,
    context: int,
    seed: int,
    settings: FitSettings,
) -> list[list[int]]:
    """Passages of `context` tokens: some go on from the user's text, and the rest from openings in many styles."""
    rng = random.Random(seed)
    count = max(1, tokens // context)
    continued = rng.sample(texts, min(len(texts), round(settings.continued_share * count)))
    openings = [example.ids[: math.ceil(_OPENING_SHARE * context) + 1] for example in continued]
    openings += _encoded(tokenizing, _lines("openings.txt", rng), count - len(continued))
    passages = _sampled(tokenizing.hooked, openings, context, seed)
    for row in range(len(continued), count):
        if rng.random() < settings.wrapped_share:
            passages[row] = _wrapped(tokenizing, passages[row], rng)
    return passages


def own_lists(tokenizing: Tokenizing, tokens: int, context: int, seed: int) -> list[list[int]]:
    """Short texts that go on from the start of a list of facts. Prose recalls a fact only now and then."""
    length = min(context, _LIST_TOKENS)
    openings = _encoded(tokenizing, _lines("lists.txt", random.Random(seed)), max(1, tokens // length))
    return _sampled(tokenizing.hooked, openings, length, seed)


def own_remarks(tokenizing: Tokenizing, tokens: int, context: int, seed: int) -> list[list[int]]:
    """Short texts about the people, places and things that are common enough to have a token of their own."""
    rng = random.Random(seed)
    length = min(context, _REMARK_TOKENS)
    count = max(1, tokens // length)
    names = _common_names(tokenizing)[: _NAMES_A_REMARK * count]
    lines = [rng.choice(_FRAMES).format(name) for name in rng.sample(names, len(names))]
    return _sampled(tokenizing.hooked, _encoded(tokenizing, lines, count), length, seed)


def _common_names(tokenizing: Tokenizing) -> list[str]:
    """Capitalised words that the vocabulary lacks in lower case. Its order is roughly that of frequency."""
    pieces = tokenizing.tokenizer.convert_ids_to_tokens(tokenizing.ordinary_ids)
    words = [piece[1:] for piece in pieces if piece and piece[0] in _WORD_STARTS]
    known = set(words)
    return [word for word in words if re.fullmatch("[A-Z][a-z]{3,}", word) and word.lower() not in known]


def _lines(name: str, rng: random.Random) -> list[str]:
    lines = files(__package__).joinpath(name).read_text(encoding="utf-8").splitlines()
    rng.shuffle(lines)
    return lines


def _encoded(tokenizing: Tokenizing, lines: Sequence[str], count: int) -> list[list[int]]:
    """`count` openings, which start over when the lines run out."""
    return [
        tokenizing.with_default_specials(tokenizing.token_ids(line)) for line in islice(cycle(lines), count)
    ]


def _sampled(
    hooked: HookedModel, openings: Sequence[Sequence[int]], length: int, seed: int
) -> list[list[int]]:
    cache_bytes = sum(8 * layer.kv_heads * layer.d_head for layer in hooked.layers)
    at_once = max(1, min(_MOST_AT_ONCE, _MOST_CACHE_BYTES // max(1, cache_bytes)) // length)
    draws = torch.rand(len(openings), length, generator=torch.Generator().manual_seed(seed))
    own = list(shard(openings))
    written: dict[int, list[int]] = {}
    for start in range(0, len(own), at_once):
        rows = own[start : start + at_once]
        sampled = sampled_text(hooked, [openings[row] for row in rows], draws[rows])
        written.update(zip(rows, sampled, strict=True))
    return [passage for _, passage in sorted(pair for part in all_gather(written) for pair in part.items())]


def _wrapped(tokenizing: Tokenizing, passage: list[int], rng: random.Random) -> list[int]:
    """Hard-wrapped, as mail, manuals and plain-text books are. Models read such text with heads that count a
    line's length, and hardly ever write it unprompted."""
    width = rng.randint(60, 80)
    lines = tokenizing.tokenizer.decode(passage).split("\n")
    wrapped = "\n".join(textwrap.fill(line, width) for line in lines)
    ids = tokenizing.with_default_specials(tokenizing.token_ids(wrapped))
    return ids[: len(passage)] if len(ids) >= len(passage) else passage
