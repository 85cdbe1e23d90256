"""The text that an edit is fitted on: the user's, and for a causal model also probes and its own writing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from manyheads.data.own_text import own_text
from manyheads.data.repeats import repeating_windows
from manyheads.data.sampling import evenly
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.journal import Journal, Tensors
from manyheads.edit.speed import Fast
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import Kind
from manyheads.tasks.task import Task

# Ordinary text uses induction heads too little for a fit to protect them.
_PROBE_SHARE = 0.2
_CHECK_SHARE, _MOST_CHECK_TOKENS = 0.1, 2048


@dataclass(frozen=True)
class Calibration:
    """Batches in random order, so that any few of them are a fair sample."""

    fitting: list[Batch]
    checking: list[Batch]  # never fitted on; they decide whether a stage is kept

    @property
    def batches(self) -> list[Batch]:
        return self.fitting + self.checking

    def sample(self, tokens: int) -> list[Batch]:
        sizes = torch.tensor([int(batch.mask.sum()) for batch in self.fitting])
        return self.fitting[: int((sizes.cumsum(0) < tokens).sum()) + 1]


def calibrate(
    task: Task,
    texts: Sequence[Example],
    context: int,
    sampled_tokens: int,
    seed: int,
    journal: Journal,
    fast: Fast,
) -> Calibration:
    subject, generator = task.subject, torch.Generator().manual_seed(seed)
    tokenizing = Tokenizing(subject)
    kinds = [list(texts)]
    if subject.kind == Kind.CAUSAL:
        if sampled_tokens:

            def write() -> Tensors:
                with fast():
                    return {"ids": torch.tensor(own_text(tokenizing, sampled_tokens, context, seed))}

            kinds.append([Example(row) for row in journal.remember("samples", write)["ids"].tolist()])
        prose = [example for examples in kinds for example in examples]
        count = math.ceil(sum(map(len, prose)) / context * _PROBE_SHARE / (1 - _PROBE_SHARE))
        kinds.append(repeating_windows(tokenizing, prose, count, context, generator))

    share = min(
        _CHECK_SHARE, _MOST_CHECK_TOKENS / sum(len(example) for examples in kinds for example in examples)
    )
    fitting, checking = [], []
    for examples in kinds:
        sizes = [len(example) for example in examples]
        aside = set(evenly(sizes, round(share * sum(sizes)))) if len(examples) > 1 else set()
        checking += [examples[place] for place in sorted(aside)]
        fitting += [example for place, example in enumerate(examples) if place not in aside]

    def batched(examples: list[Example]) -> list[Batch]:
        shuffled = [examples[place] for place in torch.randperm(len(examples), generator=generator).tolist()]
        batches = subject.batches(sorted(task.posed(shuffled, seed), key=len))
        return [batches[place] for place in torch.randperm(len(batches), generator=generator).tolist()]

    return Calibration(batched(fitting), batched(checking or fitting))
