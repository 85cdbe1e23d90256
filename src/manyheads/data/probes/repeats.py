"""Probes that say a random run of tokens twice."""

from collections.abc import Sequence

import torch

from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.models.batch import Example

# Below this many tokens, chance repeats inside a run would blur the scores, so runs are drawn without replacement.
_SMALL_VOCABULARY = 4096
_LONGEST_PRACTICE_RUN = 80
_SHARE_OF_TEXT_RUNS = 0.15


def longest_run(tokenizing: Tokenizing, context: int) -> int:
    """The longest run that fits twice in `context` tokens, and in the model."""
    room = min(context, tokenizing.hooked.context) - sum(map(len, tokenizing.probe_specials))
    length = min(room // 2, len(tokenizing.ordinary_ids))
    if length < 2:
        raise ManyheadsError("the model's context or vocabulary is too small to repeat a run of two tokens")
    return length


def random_runs(
    tokenizing: Tokenizing, count: int, length: int, generator: torch.Generator
) -> list[list[int]]:
    pool = torch.tensor(tokenizing.ordinary_ids)
    if len(pool) < _SMALL_VOCABULARY:
        return [pool[torch.randperm(len(pool), generator=generator)[:length]].tolist() for _ in range(count)]
    return pool[torch.randint(len(pool), (count, length), generator=generator)].tolist()


def repeating_passages(
    tokenizing: Tokenizing, texts: Sequence[Example], count: int, context: int, generator: torch.Generator
) -> list[Example]:
    """Passages full of runs said twice: random tokens mostly, and now and then a stretch of `texts`.

    The runs vary in length, or a head could copy by position alone.
    """
    longest = min(_LONGEST_PRACTICE_RUN, longest_run(tokenizing, context))
    passages = []
    for _ in range(count):
        ids: list[int] = []
        while len(ids) < context:
            length = int(torch.randint(max(2, longest // 8), longest + 1, (), generator=generator))
            if torch.rand((), generator=generator) < _SHARE_OF_TEXT_RUNS:
                run = list(texts[int(torch.randint(len(texts), (), generator=generator))].ids[-length:])
            else:
                [run] = random_runs(tokenizing, 1, length, generator)
            ids += run * 2
        passages.append(Example(tokenizing.with_default_specials(ids)[:context]))
    return passages
