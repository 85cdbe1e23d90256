"""The text that an edit is fitted on: the user's, and what is made to cover all that the user's leaves out."""

import math
import random
import sys
from dataclasses import dataclass
from typing import TypeVar

import torch

from manyheads.data.corpus import Corpus, TextRequest, read_corpus
from manyheads.data.lengthening import lengthened
from manyheads.data.own_text import own_text
from manyheads.data.repeats import repeating_windows
from manyheads.data.sampling import evenly
from manyheads.data.splices import spliced
from manyheads.data.starts import varied_starts
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.journal import Journal, Tensors
from manyheads.edit.rounds import Rounds
from manyheads.edit.speed import Fast
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import Kind
from manyheads.models.subject import BATCH_TOKENS, Subject
from manyheads.models.team import dealt, team_size
from manyheads.tasks.task import Task

Item = TypeVar("Item")

# Ordinary text uses induction heads too little for a fit to protect them.
_PROBE_SHARE = 0.2
_GROUPED_PROBE_SHARE = 1 / 3  # a model that already shares its keys has fewer to spare for copying
_CHECK_SHARE, _MOST_CHECK_TOKENS = 0.1, 2048


@dataclass(frozen=True)
class Calibration:
    """Batches in random order, so that any few of them are a fair sample."""

    fitting: list[Batch]
    checking: list[Batch]  # never fitted on; they decide whether a stage is kept
    context: int  # only the joined windows are longer
    starts: list[Batch]  # among `fitting`, and too unlike text to take statistics on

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

    def sample(self, subject: Subject, tokens: int, batch_tokens: int, *, long: bool) -> list[Batch]:
        """About this many tokens, batched anew; without the joined windows unless `long`."""
        kept = (
            [each for each in batch.examples if long or len(each) <= self.context]
            for batch in self.fitting
            if batch not in self.starts
        )
        batches = [batch for examples in kept for batch in subject.batches(examples, batch_tokens)]
        sizes = torch.tensor([int(batch.mask.sum()) for batch in batches])
        return batches[: int((sizes.cumsum(0) < tokens).sum()) + 1]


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
                    return {"ids": torch.tensor(own_text(tokenizing, texts, sampled_tokens, context, seed))}

            kinds.append([Example(row) for row in journal.remember("samples", write)["ids"].tolist()])
        prose = [example for examples in kinds for example in examples]
        grouped = any(layer.kv_heads < len(layer.numbers) for layer in subject.layers)
        probes = _GROUPED_PROBE_SHARE if grouped else _PROBE_SHARE
        count = math.ceil(sum(map(len, prose)) / context * probes / (1 - probes))
        kinds.append(repeating_windows(tokenizing, prose, count, context, generator))
    elif subject.kind in (Kind.CLASSIFIER, Kind.MULTI_LABEL) and not subject.has_decoder:
        # The built-in prose brings the words and punctuation that a small sample happens to lack.
        prose = read_corpus(subject, TextRequest(), tokens=sum(map(len, texts)), context=context).examples
        kinds += [
            spliced(texts, context, seed),
            [example for example in prose if example not in corpus.held_out],
        ]

    share = min(
        _CHECK_SHARE, _MOST_CHECK_TOKENS / sum(len(example) for examples in kinds for example in examples)
    )
    fitting, checking, chance = [], [], random.Random(seed)
    for examples in kinds:
        sizes = [len(example) for example in examples]
        aside = set(evenly(sizes, round(share * sum(sizes)))) if len(examples) > 1 else set()
        checking += [examples[place] for place in sorted(aside)]
        rest = [example for place, example in enumerate(examples) if place not in aside]
        windowed = subject.kind in (Kind.CAUSAL, Kind.MASKED)
        fitting += lengthened(tokenizing, rest, context, chance) if windowed else rest

    step_tokens = max(BATCH_TOKENS, team_size() * context)  # a window for each process

    def shuffled(items: list[Item]) -> list[Item]:
        return [items[place] for place in torch.randperm(len(items), generator=generator).tolist()]

    def batched(examples: list[Example]) -> list[Batch]:
        return subject.batches(sorted(task.posed(shuffled(examples), seed), key=len), step_tokens)

    starts = batched(varied_starts(tokenizing, fitting, chance)) if subject.kind == Kind.CAUSAL else []
    return Calibration(
        shuffled(batched(fitting) + starts), shuffled(batched(checking or fitting)), context, starts
    )
