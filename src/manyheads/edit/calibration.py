"""The text that an edit is fitted on: the user's, and what is made to cover all that the user's leaves out."""

import math
import random
import sys
from dataclasses import dataclass, replace

import torch

from manyheads.data.corpus import Corpus, TextRequest, read_corpus
from manyheads.data.own_text import own_text
from manyheads.data.repeats import repeating_windows
from manyheads.data.sampling import evenly
from manyheads.data.splices import spliced
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.journal import Journal, Tensors
from manyheads.edit.rounds import Rounds
from manyheads.edit.speed import Fast
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import Kind
from manyheads.models.subject import BATCH_TOKENS, Subject
from manyheads.models.team import dealt, team_size
from manyheads.tasks.task import Task

# Ordinary text uses induction heads too little for a fit to protect them.
_PROBE_SHARE = 0.2
_STRETCHED_SHARE, _REACH = 0.35, 16  # the reach is in windows
_CHECK_SHARE, _MOST_CHECK_TOKENS = 0.1, 2048


@dataclass(frozen=True)
class Calibration:
    """Batches in random order, so that any few of them are a fair sample."""

    fitting: list[Batch]
    checking: list[Batch]  # never fitted on; they decide whether a stage is kept

    def rounds(self, subject: Subject) -> Rounds[Batch]:
        """This process's rows of each batch. All rows are dealt in turn, so small batches spread evenly too."""
        batches = self.fitting + self.checking
        rows: list[list[Example]] = [[] for _ in batches]
        for place, example in dealt(
            [(place, example) for place, batch in enumerate(batches) for example in batch.examples]
        ).values():
            rows[place].append(example)
        own = [subject.batches(examples, sys.maxsize)[0] if examples else None for examples in rows]
        return Rounds(own[: len(self.fitting)], [batch for batch in own[len(self.fitting) :] if batch])

    def sample(self, tokens: int) -> list[Batch]:
        sizes = torch.tensor([int(batch.mask.sum()) for batch in self.fitting])
        return self.fitting[: int((sizes.cumsum(0) < tokens).sum()) + 1]


def calibrate(
    task: Task, corpus: Corpus, sampled_tokens: int, seed: int, journal: Journal, fast: Fast
) -> Calibration:
    texts, context = corpus.examples, corpus.context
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
    elif subject.kind in (Kind.CLASSIFIER, Kind.MULTI_LABEL) and not subject.has_decoder:
        # The built-in prose brings the words and punctuation that a small sample happens to lack.
        prose = read_corpus(subject, TextRequest(), tokens=sum(map(len, texts)), context=context).examples
        kinds += [
            spliced(texts, context, seed),
            [example for example in prose if example not in corpus.held_out],
        ]

    if subject.kind in (Kind.CAUSAL, Kind.MASKED) and subject.takes_positions:
        reach, chance = min(subject.context, _REACH * context), random.Random(seed)
        kinds = [[_stretched(example, reach, chance) for example in examples] for examples in kinds]

    share = min(
        _CHECK_SHARE, _MOST_CHECK_TOKENS / sum(len(example) for examples in kinds for example in examples)
    )
    fitting, checking = [], []
    for examples in kinds:
        sizes = [len(example) for example in examples]
        aside = set(evenly(sizes, round(share * sum(sizes)))) if len(examples) > 1 else set()
        checking += [examples[place] for place in sorted(aside)]
        fitting += [example for place, example in enumerate(examples) if place not in aside]

    step_tokens = max(BATCH_TOKENS, team_size() * context)  # a window for each process

    def batched(examples: list[Example]) -> list[Batch]:
        shuffled = [examples[place] for place in torch.randperm(len(examples), generator=generator).tolist()]
        batches = subject.batches(sorted(task.posed(shuffled, seed), key=len), step_tokens)
        return [batches[place] for place in torch.randperm(len(batches), generator=generator).tolist()]

    return Calibration(batched(fitting), batched(checking or fitting))


def _stretched(example: Example, reach: int, chance: random.Random) -> Example:
    """Often, the same tokens with one jump in their positions (Zhu et al. 2023).

    A fit that has seen only the first positions of a model ruins the later ones. A jump shows it those, and long
    distances, at the cost of a short window.
    """
    room = reach - len(example)
    if room <= 0 or chance.random() > _STRETCHED_SHARE:
        return example
    # Some jumps go all the way, or the very last positions would hardly ever be seen.
    at, jump = chance.randint(1, max(1, len(example) // 2)), min(room, chance.randint(1, room + room // 4))
    return replace(example, positions=[place + jump * (place >= at) for place in range(len(example))])
