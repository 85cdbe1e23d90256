"""Examples made from the text, to show a fit what ordinary passages leave out."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from manyheads.data.probes.recall import recall_documents
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.settings import FitSettings
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel
from manyheads.models.weights.rotary import has_rope

_START_LENGTH = 3
_START_CANDIDATES = 50_000


@dataclass(frozen=True)
class RecallExample(Example):
    answers: Sequence[int] = ()  # the positions that predict a needle's value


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
    """The same text, with some passages joined. A fit that has seen only the first positions ruins the later ones."""
    hooked = tokenizing.hooked
    length = joined_length(hooked, context, settings)
    before, after = map(len, tokenizing.default_specials)
    shuffled = rng.sample(examples, len(examples))
    count = round((settings.causal_long_share if hooked.causal else settings.long_share) * len(examples))
    runs: list[list[Sequence[int]]] = []
    for example in shuffled[:count]:
        ids = example.ids[before : len(example) - after]
        if not runs or before + sum(map(len, runs[-1])) + len(ids) + after > length:
            runs.append([])
        runs[-1].append(ids)
    if hooked.causal:
        # All first halves come before all second halves, so that what a text refers back to lies far away.
        runs = [[ids[: len(ids) // 2] for ids in run] + [ids[len(ids) // 2 :] for ids in run] for run in runs]
    long = [Example(tokenizing.with_default_specials(list(chain(*run)))) for run in runs]
    return shuffled[count:] + _with_jumps(hooked, long, settings.jump_reach * length, rng)


def recall_examples(
    tokenizing: Tokenizing,
    filler: Sequence[Example],
    tokens: int,
    context: int,
    settings: FitSettings,
    seed: int,
) -> list[Example]:
    """Long documents that ask at their end for needles and passages from all depths."""
    length = joined_length(tokenizing.hooked, context, settings)
    documents = recall_documents(
        tokenizing,
        filler,
        math.ceil(tokens / length),
        length,
        purpose="fitting",
        seed=seed,
        needles=max(1, length // settings.tokens_a_needle),
        least_filler=length // 4,
    )
    examples = [
        RecallExample(
            document.ids, answers=[at - 1 for needle in document.needles for at in needle.positions]
        )
        for document in documents
    ]
    return _with_jumps(tokenizing.hooked, examples, settings.jump_reach * length, random.Random(seed))


def _with_jumps(
    hooked: HookedModel, examples: Sequence[Example], reach: int, rng: random.Random
) -> list[Example]:
    # To a model with learned positions, a jump is nonsense that it has never seen.
    if not has_rope(hooked):
        return list(examples)
    return [_with_jump(example, min(hooked.context, reach), rng) for example in examples]


def _with_jump(example: Example, reach: int, rng: random.Random) -> Example:
    """One jump in the positions shows longer distances than the passage has (Zhu et al. 2023)."""
    room = reach - len(example)
    at = rng.randint(1, max(1, len(example) // 2))
    # Some jumps go all the way, or the very last positions would hardly ever be seen.
    jump = min(room, rng.randint(0, room + room // 4))
    return replace(example, positions=[*range(at), *range(at + jump, len(example) + jump)])


def varied_starts(
    tokenizing: Tokenizing, texts: Sequence[Example], share: float, rng: random.Random
) -> list[Example]:
    """Very short passages that begin with many different tokens; none where a BOS always comes first.

    A causal model makes its attention sink out of whatever token comes first. If an edit spoils that for some token,
    every text that starts with it turns to noise, and ordinary passages show a fit only a hundred first tokens.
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
