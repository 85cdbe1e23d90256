"""Gradient steps on the whole model's divergence from the intact one."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from time import monotonic

import torch
from torch import Tensor, nn

from manyheads.compute.distributed import all_gather, all_sum
from manyheads.edit.calibration.additions import RecallExample
from manyheads.edit.calibration.batches import Split
from manyheads.edit.fit.optimizer import RelativeAdam, restore, snapshot
from manyheads.edit.fit.shortlist import Shortlist, can_shortlist, token_likelihoods
from manyheads.edit.journal import Journal
from manyheads.edit.settings import FitSettings
from manyheads.evaluation.quality import recorded_outputs
from manyheads.evaluation.task import Task
from manyheads.models.batch import Batch
from manyheads.models.hooks.replay import Replay
from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.progress import track

_SECONDS_BETWEEN_SAVES = 60


def distil(
    task: Task,
    parameters: Sequence[nn.Parameter],
    teacher: Split[Replay],
    steps: int | None,
    rate: float,
    settings: FitSettings,
    journal: Journal,
    stage: str,
) -> bool:
    """Train `parameters` toward the teacher's passes. Says whether that helped on the checking batches; if it did
    not, it is undone. Without `steps` it takes a few passes over the text."""

    def check() -> float:
        divergences = [
            task.distribution.divergence(recorded_outputs(replay), task.outputs(replay.batch))
            for replay in teacher.checking
        ]
        return all_sum(sum(each.sum().item() for each in divergences)) / all_sum(sum(map(len, divergences)))

    likelihoods: dict[int, Tensor] = {}  # by batch; the teacher unembeds each one in full only once

    def backward(step: int) -> None:
        index = step % len(teacher.fitting)
        if (replay := teacher.fitting[index]) is None:
            return
        shortlist = None
        if can_shortlist(task.hooked, replay.batch) and can_shortlist(replay.hooked, replay.batch):
            if index not in likelihoods:
                likelihoods[index] = token_likelihoods(recorded_outputs(replay))
            shortlist = Shortlist.drawn(likelihoods[index], replay.batch, step)
        _backward(task, replay, shortlist, settings.needle_weight)

    before = max(0.0, check())
    start = snapshot(parameters)
    growth = 1.0
    if task.hooked.kind in LANGUAGE_MODELS:
        growth = min(2, max(1, before / settings.huge_divergence))
        rate *= growth * min(1, before / settings.large_divergence) ** 1.5
    steps = steps or round(growth * settings.distil_passes * len(teacher.fitting))
    learn(RelativeAdam(parameters, rate, steps, clipped=True), backward, "Distilling", journal, stage)
    helped = check() < before
    if not helped:
        restore(parameters, start)
    return helped


def _backward(task: Task, teacher: Replay, shortlist: Shortlist | None, needle_weight: float) -> None:
    """Add the gradient of one batch's divergence to the weights that are learning."""
    with shortlist.unembedding(teacher.hooked) if shortlist else nullcontext():
        expected = recorded_outputs(teacher)
    with shortlist.unembedding(task.hooked) if shortlist else nullcontext(), torch.enable_grad():
        outputs = task.outputs(teacher.batch)
    found = outputs.detach()
    rows, answers = _needle_answers(teacher.batch)
    if shortlist:
        expected, found = expected + shortlist.offsets, found + shortlist.offsets
        answers = shortlist.columns(answers)
    if rows:
        # The right answer gets half of the probability, since a small teacher misses many itself.
        expected[rows, answers] = expected[rows, answers].logaddexp(expected[rows].logsumexp(-1))
    gradient = task.distribution.divergence_gradient(expected, found)
    gradient[rows] *= needle_weight
    outputs.backward(gradient)


def _needle_answers(batch: Batch) -> tuple[list[int], list[int]]:
    """The rows of the batch's outputs that answer a needle, and the right token for each."""
    rows, answers = [], []
    first_row = 0
    for example in batch.examples:
        if isinstance(example, RecallExample):
            rows += [first_row + position for position in example.answers]
            answers += [example.ids[position + 1] for position in example.answers]
        first_row += len(example) - 1  # a causal model predicts at every position but the last
    return rows, answers


def learn(
    optimizer: RelativeAdam, backward: Callable[[int], None], description: str, journal: Journal, stage: str
) -> None:
    """Take the optimizer's steps, from where the journal says that an earlier run stopped."""
    if saved := journal.read(stage):
        optimizer.load(saved)
    saved_at = monotonic()
    with optimizer.learning():
        for step in track(range(optimizer.step, optimizer.steps), description):
            backward(step)
            optimizer.advance()
            due = any(all_gather(monotonic() - saved_at > _SECONDS_BETWEEN_SAVES))
            if due or optimizer.step == optimizer.steps:
                journal.write(stage, optimizer.state())
                saved_at = monotonic()
