"""Synthetic tasks for small models: repeated runs, which call for induction, and a double lookup."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from string import ascii_letters, ascii_lowercase, digits
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from manyheads.models.batch import UNSCORED
from manyheads.training.llama import BOS, FIRST_ORDINARY, character_tokenizer, word_tokenizer

REPEAT_CHARACTERS = ascii_letters + digits + " ."
REPEAT_CONTEXT = 64
# A run of fixed length could be copied by position alone. The longest is that of the role probes.
_SHORTEST_RUN = 8
_LONGEST_RUN = (REPEAT_CONTEXT - 1) // 2

_KEYS = ascii_lowercase[:12]
_VALUES = digits + "ABCDEF"
_QUESTIONS = 12
_FACTS = [f"{key}={value}" for key in _KEYS for value in _VALUES]
_ASKED = [f"{first}{second}?" for first in _KEYS for second in _KEYS]
LOOKUP_WORDS = [*_FACTS, *_ASKED, *(first + second for first in _VALUES for second in _VALUES)]

# All runs are scored on the same sequences. Training draws with even seeds only, so it never meets them.
_HELD_OUT_SEED = 1


@dataclass(frozen=True)
class Sequences:
    ids: Int[Tensor, "batch query"]
    targets: Int[Tensor, "batch query"]  # the right output at each position, or UNSCORED

    @classmethod
    def predicting(cls, targets: Int[Tensor, "batch query"]) -> "Sequences":
        """Next-token prediction: each position reads the target before its own, and the first reads BOS."""
        return cls(_after_bos(targets[:, :-1]), targets)


@dataclass(frozen=True)
class TrainingData:
    """What a model learns from, and the sequences on which it is scored."""

    tokenizer: Any
    draw: Callable[[int, torch.Generator], Sequences]
    held_out: Sequences

    @property
    def context(self) -> int:
        return self.held_out.ids.shape[1]

    def batches(self, size: int, seed: int) -> Iterator[Sequences]:
        generator = torch.Generator().manual_seed(2 * seed)
        while True:
            yield self.draw(size, generator)


def induction_data() -> TrainingData:
    held_out = repeated_runs(64, torch.Generator().manual_seed(_HELD_OUT_SEED))
    return TrainingData(character_tokenizer(REPEAT_CHARACTERS), repeated_runs, held_out)


def lookup_data() -> TrainingData:
    held_out = double_lookups(128, torch.Generator().manual_seed(_HELD_OUT_SEED))
    return TrainingData(word_tokenizer(LOOKUP_WORDS), double_lookups, held_out)


def repeated_runs(count: int, generator: torch.Generator) -> Sequences:
    """Each sequence says one random run of distinct characters over and over."""
    runs = _shuffles(count, len(REPEAT_CHARACTERS), generator)
    lengths = torch.randint(_SHORTEST_RUN, _LONGEST_RUN + 1, (count, 1), generator=generator)
    return Sequences.predicting(FIRST_ORDINARY + runs.gather(1, torch.arange(REPEAT_CONTEXT) % lengths))


def double_lookups(count: int, generator: torch.Generator) -> Sequences:
    """Facts such as `c=7 a=F`, then questions such as `ac?`, whose answer is the one token `F7`.

    Both values must reach the question's position, and in the right order.
    """
    keys, values = len(_KEYS), len(_VALUES)
    value_of = torch.randint(values, (count, keys), generator=generator)
    order = _shuffles(count, keys, generator)
    first = torch.randint(keys, (count, _QUESTIONS), generator=generator)
    second = (first + torch.randint(1, keys, (count, _QUESTIONS), generator=generator)) % keys

    facts = order * values + value_of.gather(1, order)
    questions = len(_FACTS) + first * keys + second
    answers = len(_FACTS) + len(_ASKED) + value_of.gather(1, first) * values + value_of.gather(1, second)
    return Sequences(
        _after_bos(FIRST_ORDINARY + torch.cat([facts, questions], 1)),
        torch.cat([torch.full((count, 1 + keys), UNSCORED), FIRST_ORDINARY + answers], 1),
    )


def _shuffles(count: int, size: int, generator: torch.Generator) -> Tensor:
    return torch.rand(count, size, generator=generator).argsort(1)


def _after_bos(ids: Tensor) -> Tensor:
    return torch.cat([torch.full((len(ids), 1), BOS), ids], 1)
