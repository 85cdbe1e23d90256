"""Examples made from the text, to show a fit what ordinary windows leave out."""

import random
from collections.abc import Sequence
from dataclasses import replace

from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.settings import FitSettings
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel
from manyheads.models.weights.rotary import has_rope

_START_LENGTH = 3
_START_CANDIDATES = 50_000


def joined_length(hooked: HookedModel, context: int, settings: FitSettings) -> int:
    return max(
        context, min(hooked.context, settings.most_joined_windows * context, settings.most_joined_tokens)
    )


def lengthened(
    tokenizing: Tokenizing,
    examples: Sequence[Example],
    context: int,
    settings: FitSettings,
    rng: random.Random,
) -> list[Example]:
    """The same text, with some windows joined. A fit that has seen only the first positions ruins the later ones."""
    hooked = tokenizing.hooked
    length = joined_length(hooked, context, settings)
    before, after = map(len, tokenizing.default_specials)
    shuffled = rng.sample(examples, len(examples))
    count = round(settings.long_share * len(examples))
    runs: list[list[int]] = []
    for example in shuffled[:count]:
        ids = example.ids[before : len(example) - after]
        if not runs or before + len(runs[-1]) + len(ids) + after > length:
            runs.append([])
        runs[-1] += ids
    long = [Example(tokenizing.with_default_specials(run)) for run in runs]
    # To a model with learned positions, a jump is nonsense that it has never seen.
    if has_rope(hooked):
        long = [
            _with_jump(example, min(hooked.context, settings.jump_reach * length), rng) for example in long
        ]
    return shuffled[count:] + long


def _with_jump(example: Example, reach: int, rng: random.Random) -> Example:
    """One jump in the positions shows longer distances than the window has (Zhu et al. 2023)."""
    room = reach - len(example)
    at = rng.randint(1, max(1, len(example) // 2))
    # Some jumps go all the way, or the very last positions would hardly ever be seen.
    jump = min(room, rng.randint(0, room + room // 4))
    return replace(example, positions=[*range(at), *range(at + jump, len(example) + jump)])


def varied_starts(
    tokenizing: Tokenizing, texts: Sequence[Example], share: float, rng: random.Random
) -> list[Example]:
    """Very short windows that begin with many different tokens; none where a BOS always comes first.

    A causal model makes its attention sink out of whatever token comes first. If an edit spoils that for some token,
    every text that starts with it turns to noise, and ordinary windows show a fit only a hundred first tokens.
    """
    tokens = [token for example in texts for token in example.ids]
    if tokenizing.default_specials[0] or len(tokens) < _START_LENGTH:
        return []
    vocabulary = tokenizing.ordinary_ids[:_START_CANDIDATES]
    # Spaces and punctuation are the ones that fail.
    marks = [token for token in vocabulary if not any(map(str.isalnum, tokenizing.tokenizer.decode([token])))]
    count = round(share * len(tokens) / _START_LENGTH)
    used = sorted(set(tokens))
    pools = (
        (sorted({*marks} & {*used}), count // 8),
        (marks, count // 2),
        (used, count // 4),
        (vocabulary, count // 8),
    )
    firsts = [token for pool, most in pools for token in rng.sample(pool, min(most, len(pool)))]
    indices = [rng.randrange(len(tokens) - _START_LENGTH + 1) for _ in firsts]
    return [
        Example([first, *tokens[index : index + _START_LENGTH - 1]])
        for first, index in zip(firsts, indices, strict=True)
    ]
