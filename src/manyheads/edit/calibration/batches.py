"""The text that an edit is fitted on: the user's, and what is made to cover all that the user's leaves out."""

import math
import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from manyheads.data.corpus import Corpus, DataOptions, read_corpus
from manyheads.data.probes.repeats import repeating_windows
from manyheads.data.sampling import spread_evenly
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.calibration.additions import lengthened, varied_starts
from manyheads.edit.calibration.own_text import own_text
from manyheads.edit.calibration.splices import spliced
from manyheads.edit.journal import Journal, Tensors
from manyheads.edit.settings import FitSettings
from manyheads.evaluation.task import Task
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import Kind
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.runtime.distributed import shard, world_size

MatmulPrecision = Callable[[], AbstractContextManager[Any]]
Item = TypeVar("Item")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Split(Generic[Item]):
    """Something for each batch of the calibration, or None where this process holds no row of that batch."""

    fitting: list[Item | None]  # as long in every process, since they take each step together
    checking: list[Item]

    def map(self, change: Callable[[Item], Other]) -> "Split[Other]":
        fitting = [None if item is None else change(item) for item in self.fitting]
        return Split(fitting, [change(item) for item in self.checking])

    def beside(self, other: "Split[Other]") -> "Split[tuple[Item, Other]]":
        pairs = zip(self.fitting, other.fitting, strict=True)
        fitting = [None if mine is None or theirs is None else (mine, theirs) for mine, theirs in pairs]
        return Split(fitting, list(zip(self.checking, other.checking, strict=True)))

    def held(self) -> list[Item]:
        return [item for item in self.fitting if item is not None]


@dataclass(frozen=True)
class Calibration:
    """Batches in random order, so that any few of them are a fair sample."""

    fitting: list[Batch]
    checking: list[Batch]  # never fitted on; they decide whether a stage is kept
    context: int  # only the joined windows are longer
    starts: list[Batch]  # among `fitting`, and too unlike text to take statistics on

    def split(self, hooked: HookedModel) -> Split[Batch]:
        """This process's rows of each batch. All rows are dealt in turn, so small batches spread evenly too."""
        batches = self.fitting + self.checking
        rows: list[list[Example]] = [[] for _ in batches]
        numbered = [(index, example) for index, batch in enumerate(batches) for example in batch.examples]
        for index, example in shard(numbered).values():
            rows[index].append(example)
        own = [hooked.batches(examples, sys.maxsize)[0] if examples else None for examples in rows]
        return Split(own[: len(self.fitting)], [batch for batch in own[len(self.fitting) :] if batch])

    def sample(self, hooked: HookedModel, tokens: int, batch_tokens: int, *, long: bool) -> list[Batch]:
        """About this many tokens, batched anew; without the joined windows unless `long`."""
        kept = (
            [each for each in batch.examples if long or len(each) <= self.context]
            for batch in self.fitting
            if batch not in self.starts
        )
        batches = [batch for examples in kept for batch in hooked.batches(examples, batch_tokens)]
        sizes = torch.tensor([int(batch.mask.sum()) for batch in batches])
        return batches[: int((sizes.cumsum(0) < tokens).sum()) + 1]


def calibrate(
    task: Task,
    corpus: Corpus,
    sampled_tokens: int,
    seed: int,
    settings: FitSettings,
    journal: Journal,
    fast: MatmulPrecision,
) -> Calibration:
    texts, context = corpus.examples, corpus.context
    hooked = task.hooked
    generator = torch.Generator().manual_seed(seed)
    tokenizing = Tokenizing(hooked)
    kinds = [list(texts)]
    if hooked.kind == Kind.CAUSAL:
        if sampled_tokens:

            def write() -> Tensors:
                with fast():
                    return {
                        "ids": torch.tensor(
                            own_text(tokenizing, texts, sampled_tokens, context, seed, settings)
                        )
                    }

            kinds.append([Example(row) for row in journal.remember("samples", write)["ids"].tolist()])
        prose = [example for examples in kinds for example in examples]
        grouped = any(layer.kv_heads < len(layer.head_ids) for layer in hooked.layers)
        probes = settings.grouped_repeat_share if grouped else settings.repeat_share
        count = math.ceil(sum(map(len, prose)) / context * probes / (1 - probes))
        kinds.append(repeating_windows(tokenizing, prose, count, context, generator))
    elif hooked.kind in (Kind.CLASSIFIER, Kind.MULTI_LABEL) and not hooked.has_decoder:
        # The built-in prose brings the words and punctuation that a small sample happens to lack.
        prose = read_corpus(hooked, DataOptions(), tokens=sum(map(len, texts)), context=context).examples
        kinds.append(spliced(texts, context, seed))
        kinds.append([example for example in prose if example not in corpus.held_out])

    tokens = sum(len(example) for examples in kinds for example in examples)
    share = min(settings.check_share, settings.most_check_tokens / tokens)
    fitting, checking = [], []
    rng = random.Random(seed)
    for examples in kinds:
        sizes = [len(example) for example in examples]
        aside = set(spread_evenly(sizes, round(share * sum(sizes)))) if len(examples) > 1 else set()
        checking += [examples[index] for index in sorted(aside)]
        rest = [example for index, example in enumerate(examples) if index not in aside]
        windowed = hooked.kind in (Kind.CAUSAL, Kind.MASKED)
        fitting += lengthened(tokenizing, rest, context, settings, rng) if windowed else rest

    step_tokens = max(BATCH_TOKENS, world_size() * context)  # a window for each process

    def shuffled(items: list[Item]) -> list[Item]:
        return [items[index] for index in torch.randperm(len(items), generator=generator).tolist()]

    def batched(examples: list[Example]) -> list[Batch]:
        return hooked.batches(sorted(task.with_targets(shuffled(examples), seed), key=len), step_tokens)

    starts = []
    if hooked.kind == Kind.CAUSAL:
        starts = batched(varied_starts(tokenizing, fitting, settings.start_share, rng))
    return Calibration(
        shuffled(batched(fitting) + starts), shuffled(batched(checking or fitting)), context, starts
    )
