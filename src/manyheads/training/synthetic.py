"""Made-up tasks for small models: repeated runs, which call for induction, and a double lookup."""

from dataclasses import dataclass
from string import ascii_letters, ascii_lowercase, digits

import torch
from jaxtyping import Int
from torch import Tensor

from manyheads.models.batch import UNSCORED
from manyheads.training.llama import BOS, FIRST_ORDINARY

REPEAT_CHARACTERS = ascii_letters + digits + " ."
REPEAT_CONTEXT = 64
# A run of fixed length could be copied by position alone. The longest is that of the census's probes.
_SHORTEST_RUN, _LONGEST_RUN = 8, (REPEAT_CONTEXT - 1) // 2

_KEYS, _VALUES, _QUESTIONS = ascii_lowercase[:12], digits + "ABCDEF", 12
_FACTS = [f"{key}={value}" for key in _KEYS for value in _VALUES]
_ASKED = [f"{first}{second}?" for first in _KEYS for second in _KEYS]
LOOKUP_WORDS = [*_FACTS, *_ASKED, *(first + second for first in _VALUES for second in _VALUES)]


@dataclass(frozen=True)
class Sequences:
    ids: Int[Tensor, "batch query"]
    targets: Int[Tensor, "batch query"]  # the right output at each position, or UNSCORED

    @classmethod
    def predicting(cls, targets: Int[Tensor, "batch query"]) -> "Sequences":
        """Next-token prediction: each position reads the target before its own, and the first reads BOS."""
        return cls(_after_bos(targets[:, :-1]), targets)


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
