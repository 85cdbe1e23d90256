"""The text that an edit is fitted on: the user's, and what is made to cover all that the user's leaves out."""

import math
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import torch

from manyheads.compute.distributed import shard, world_size
from manyheads.compute.precision import MatmulPrecision
from manyheads.data.corpus import Corpus, DataOptions, read_corpus
from manyheads.data.probes.repeats import repeating_passages
from manyheads.data.sampling import spread_evenly
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.calibration.additions import lengthened, recall_examples, varied_starts
from manyheads.edit.calibration.collages import collages
from manyheads.edit.calibration.own_text import own_lists, own_remarks, own_text
from manyheads.edit.calibration.splices import spliced
from manyheads.edit.calibration.wider_texts import wider_texts
from manyheads.edit.journal import Journal
from manyheads.edit.settings import FitSettings
from manyheads.evaluation.task import Task
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium
from manyheads.models.model import BATCH_TOKENS, HookedModel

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
    context: int  # only the joined passages are longer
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
        """About this many tokens, batched anew; without the joined passages unless `long`."""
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
    rng = random.Random(seed)
    # Each kind of example gives its share to the checking batches. Only prose is joined into long passages.
    prose = [list(texts)]
    others: list[list[Example]] = []
    if hooked.kind == Kind.CAUSAL:
        with fast():
            prose, others = _causal_kinds(Tokenizing(hooked), corpus, sampled_tokens, seed, settings, journal)
    elif (
        hooked.kind in (Kind.CLASSIFIER, Kind.MULTI_LABEL)
        and not hooked.has_decoder
        and hooked.medium == Medium.TEXT
    ):
        # The built-in prose brings the words and punctuation that a small sample happens to lack.
        built_in = read_corpus(hooked, DataOptions(), tokens=corpus.tokens, context=context).examples
        others = [
            spliced(texts, context, seed),
            [example for example in built_in if example not in corpus.held_out],
        ]
    elif hooked.medium == Medium.IMAGES and settings.collage_share:
        others = [collages(texts, math.ceil(settings.collage_share * len(texts)), seed)]
    elif hooked.embeds_text and settings.wider_share:
        others = wider_texts(Tokenizing(hooked), corpus, round(settings.wider_share * corpus.tokens), seed)

    tokens = sum(len(example) for examples in prose + others for example in examples)
    share = settings.check_share
    if hooked.medium == Medium.TEXT:
        share = min(share, settings.most_check_tokens / tokens)
    fitting, checking = [], []
    for index, examples in enumerate(prose + others):
        rest, aside = _set_aside(examples, share)
        if index < len(prose) and hooked.kind in (Kind.CAUSAL, Kind.MASKED):
            rest = lengthened(Tokenizing(hooked), rest, context, settings, rng)
        fitting += rest
        checking += aside

    step_tokens = max(BATCH_TOKENS, world_size() * context)  # a passage for each process

    def shuffled(items: list[Item]) -> list[Item]:
        return [items[index] for index in torch.randperm(len(items), generator=generator).tolist()]

    def batched(examples: list[Example]) -> list[Batch]:
        return hooked.batches(sorted(task.with_targets(shuffled(examples), seed), key=len), step_tokens)

    starts = []
    if hooked.kind == Kind.CAUSAL:
        starts = batched(varied_starts(Tokenizing(hooked), fitting, settings.start_share, rng))
    return Calibration(
        shuffled(batched(fitting) + starts), shuffled(batched(checking or fitting)), context, starts
    )


def _causal_kinds(
    tokenizing: Tokenizing,
    corpus: Corpus,
    sampled_tokens: int,
    seed: int,
    settings: FitSettings,
    journal: Journal,
) -> tuple[list[list[Example]], list[list[Example]]]:
    """The kinds of prose that a causal model is fitted on, and the kinds that exercise one ability each."""
    context = corpus.context

    def written(stage: str, write: Callable[[], list[list[int]]]) -> list[Example]:
        rows = journal.remember(stage, lambda: {"ids": torch.tensor(write())})["ids"]
        return [Example(row) for row in rows.tolist()]

    prose, others = [list(corpus.examples)], []
    if sampled_tokens:
        if corpus.examples:
            sampled_tokens = round(settings.own_share * sampled_tokens)
        write = partial(own_text, tokenizing, corpus.examples, sampled_tokens, context, seed, settings)
        prose.append(written("samples", write))
    tokens = sum(len(example) for examples in prose for example in examples)
    if settings.takes_steps:
        for stage, own in (("lists", own_lists), ("remarks", own_remarks)):
            fact_tokens = round(settings.fact_share * tokens / 2)
            others.append(written(stage, partial(own, tokenizing, fact_tokens, context, seed)))

    # The filler leaves the prose, since reading it twice would take time and teach little.
    filler = []
    for index, examples in enumerate(prose):
        prose[index], aside = _set_aside(examples, settings.recall_share / 2)
        filler += aside
    texts = [example for examples in prose for example in examples]
    random.Random(seed).shuffle(filler)
    others.append(
        recall_examples(
            tokenizing, filler or texts, round(settings.recall_share * tokens), context, settings, seed
        )
    )
    repeat_share = settings.repeat_share if settings.takes_steps else settings.quick_repeat_share
    repeats = math.ceil(repeat_share * tokens / context)
    others.append(
        repeating_passages(tokenizing, texts, repeats, context, torch.Generator().manual_seed(seed))
    )
    return prose, others


def _set_aside(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """The examples that remain, and an evenly spread share of them. The only one remains."""
    sizes = [len(example) for example in examples]
    aside = set(spread_evenly(sizes, round(share * sum(sizes)))) if len(examples) > 1 else set()
    rest = [example for index, example in enumerate(examples) if index not in aside]
    return rest, [examples[index] for index in sorted(aside)]
