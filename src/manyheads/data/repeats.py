"""Probes that say a random run of tokens twice."""

import torch

from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError

# Below this many tokens, chance repeats inside a run would blur the scores, so runs are drawn without replacement.
_SMALL_VOCABULARY = 4096


def longest_run(tokenizing: Tokenizing, context: int) -> int:
    """The longest run that fits twice in `context` tokens, and in the model."""
    room = min(context, tokenizing.subject.context) - sum(map(len, tokenizing.frame))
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
