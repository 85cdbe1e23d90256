"""The text that an edit is fitted on: the user's, and what is made to cover all that the user's leaves out."""

import math
import random
import sys
from dataclasses import dataclass
from typing import TypeVar

import torch

from manyheads.data.corpus import Corpus, DataOptions, read_corpus
from manyheads.data.probes.repeats import repeating_windows
from manyheads.data.sampling import spread_evenly
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.calibration.lengthening import lengthened
from manyheads.edit.calibration.own_text import own_text
from manyheads.edit.calibration.splices import spliced
from manyheads.edit.calibration.split import Split
from manyheads.edit.calibration.starts import varied_starts
from manyheads.edit.fit.precision import MatmulPrecision
from manyheads.edit.journal import Journal, Tensors
from manyheads.evaluation.task import Task
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import Kind
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.runtime.distributed import shard, world_size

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

    def rounds(self, hooked: HookedModel) -> Split[Batch]:
        """This process's rows of each batch. All rows are dealt in turn, so small batches spread evenly too."""
        batches = self.fitting + self.checking
        rows: list[list[Example]] = [[] for _ in batches]
        for index, example in shard(
            [(index, example) for index, batch in enumerate(batches) for example in batch.examples]
        ).values():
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
    task: Task, corpus: Corpus, sampled_tokens: int, seed: int, journal: Journal, fast: MatmulPrecision
) -> Calibration:
    texts, context = corpus.examples, corpus.context
    hooked, generator = task.hooked, torch.Generator().manual_seed(seed)
    tokenizing = Tokenizing(hooked)
    kinds = [list(texts)]
    if hooked.kind == Kind.CAUSAL:
        if sampled_tokens:

            def write() -> Tensors:
                with fast():
                    return {"ids": torch.tensor(own_text(tokenizing, texts, sampled_tokens, context, seed))}

            kinds.append([Example(row) for row in journal.remember("samples", write)["ids"].tolist()])
        prose = [example for examples in kinds for example in examples]
        grouped = any(layer.kv_heads < len(layer.head_ids) for layer in hooked.layers)
        probes = _GROUPED_PROBE_SHARE if grouped else _PROBE_SHARE
        count = math.ceil(sum(map(len, prose)) / context * probes / (1 - probes))
        kinds.append(repeating_windows(tokenizing, prose, count, context, generator))
    elif hooked.kind in (Kind.CLASSIFIER, Kind.MULTI_LABEL) and not hooked.has_decoder:
        # The built-in prose brings the words and punctuation that a small sample happens to lack.
        prose = read_corpus(hooked, DataOptions(), tokens=sum(map(len, texts)), context=context).examples
        kinds += [
            spliced(texts, context, seed),
            [example for example in prose if example not in corpus.held_out],
        ]

    share = min(
        _CHECK_SHARE, _MOST_CHECK_TOKENS / sum(len(example) for examples in kinds for example in examples)
    )
    fitting, checking, rng = [], [], random.Random(seed)
    for examples in kinds:
        sizes = [len(example) for example in examples]
        aside = set(spread_evenly(sizes, round(share * sum(sizes)))) if len(examples) > 1 else set()
        checking += [examples[index] for index in sorted(aside)]
        rest = [example for index, example in enumerate(examples) if index not in aside]
        windowed = hooked.kind in (Kind.CAUSAL, Kind.MASKED)
        fitting += lengthened(tokenizing, rest, context, rng) if windowed else rest

    step_tokens = max(BATCH_TOKENS, world_size() * context)  # a window for each process

    def shuffled(items: list[Item]) -> list[Item]:
        return [items[index] for index in torch.randperm(len(items), generator=generator).tolist()]

    def batched(examples: list[Example]) -> list[Batch]:
        return hooked.batches(sorted(task.with_targets(shuffled(examples), seed), key=len), step_tokens)

    starts = batched(varied_starts(tokenizing, fitting, rng)) if hooked.kind == Kind.CAUSAL else []
    return Calibration(
        shuffled(batched(fitting) + starts), shuffled(batched(checking or fitting)), context, starts
    )
