"""Long windows made from short ones. A fit that has seen only a model's first positions ruins the later ones."""

import random
from collections.abc import Sequence
from dataclasses import replace

from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel
from manyheads.models.weights.rotary import has_rope

_LONG_SHARE = 0.3
_MOST_JOINED, _LONGEST_JOINED = 4, 1024  # windows, and tokens
_REACH = 4  # how far a jump takes a joined window, in its own lengths


def joined_length(hooked: HookedModel, context: int) -> int:
    return max(context, min(hooked.context, _MOST_JOINED * context, _LONGEST_JOINED))


def lengthened(
    tokenizing: Tokenizing, examples: Sequence[Example], context: int, rng: random.Random
) -> list[Example]:
    """The same text, with some of its windows joined end to end."""
    hooked = tokenizing.hooked
    length, (before, after) = joined_length(hooked, context), map(len, tokenizing.default_specials)
    shuffled, count = rng.sample(examples, len(examples)), round(_LONG_SHARE * len(examples))
    runs: list[list[int]] = []
    for example in shuffled[:count]:
        ids = example.ids[before : len(example) - after]
        if not runs or before + len(runs[-1]) + len(ids) + after > length:
            runs.append([])
        runs[-1] += ids
    long = [Example(tokenizing.with_default_specials(run)) for run in runs]
    # To a model with learned positions, a jump is nonsense that it has never seen.
    if has_rope(hooked):
        long = [_with_jump(example, min(hooked.context, _REACH * length), rng) for example in long]
    return shuffled[count:] + long


def _with_jump(example: Example, reach: int, rng: random.Random) -> Example:
    """One jump in the positions shows longer distances than the window has (Zhu et al. 2023)."""
    room = reach - len(example)
    # Some jumps go all the way, or the very last positions would hardly ever be seen.
    at, jump = rng.randint(1, max(1, len(example) // 2)), min(room, rng.randint(0, room + room // 4))
    return replace(example, positions=[index + jump * (index >= at) for index in range(len(example))])
