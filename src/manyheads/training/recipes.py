"""For each task of `manyheads train`: its data, and the model and optimiser settings that suit it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from manyheads.training import synthetic
from manyheads.training.llama import FIRST_ORDINARY, byte_tokenizer, character_tokenizer, word_tokenizer
from manyheads.training.synthetic import Sequences
from manyheads.training.text import Windows

_ROPE_BASE = 10_000.0
# All runs are scored on the same sequences. Training draws with even seeds only, so it never meets them.
_HELD_OUT_SEED = 1


@dataclass(frozen=True)
class Recipe:
    layers: int
    d_model: int
    steps: int
    batch: int
    learning_rate: float
    mlp_ratio: int = 0
    rope_base: float | None = _ROPE_BASE


RECIPES = {
    "induction": Recipe(layers=2, d_model=64, steps=600, batch=32, learning_rate=3e-3),
    # One layer, since two could retrieve one value each. No positions, since RoPE would spin the few
    # dimensions of a narrow head, and the task would measure that instead of the head's width.
    "lookup": Recipe(layers=1, d_model=32, steps=1000, batch=32, learning_rate=6e-3, rope_base=None),
    "text": Recipe(layers=2, d_model=64, steps=1000, batch=8, learning_rate=6e-3, mlp_ratio=2),
}
TEXT_CONTEXT = 128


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


def induction_material() -> TrainingData:
    return _generated(character_tokenizer(synthetic.REPEAT_CHARACTERS), synthetic.repeated_runs, 64)


def lookup_material() -> TrainingData:
    return _generated(word_tokenizer(synthetic.LOOKUP_WORDS), synthetic.double_lookups, 128)


def text_material(training: Windows, held_out: Windows) -> TrainingData:
    def as_sequences(windows: Windows) -> Sequences:
        return Sequences.predicting(FIRST_ORDINARY + windows.long())

    def draw(count: int, generator: torch.Generator) -> Sequences:
        return as_sequences(training[torch.randint(len(training), (count,), generator=generator)])

    return TrainingData(byte_tokenizer(), draw, as_sequences(held_out))


def _generated(
    tokenizer: Any, draw: Callable[[int, torch.Generator], Sequences], scored: int
) -> TrainingData:
    return TrainingData(tokenizer, draw, draw(scored, torch.Generator().manual_seed(_HELD_OUT_SEED)))
