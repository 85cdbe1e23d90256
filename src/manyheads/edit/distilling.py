"""Gradient steps on the whole model's divergence from the intact one."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import nn

from manyheads.edit.descent import Descent, restore, snapshot
from manyheads.edit.journal import Journal
from manyheads.models.replay import Replay
from manyheads.progress import track
from manyheads.tasks.quality import measure_quality, recorded_outputs
from manyheads.tasks.task import Task

RATE = 0.002
_SECONDS_BETWEEN_SAVES = 60


def distil(
    task: Task,
    parameters: Sequence[nn.Parameter],
    lesson: Callable[[int], Replay],
    checking: Sequence[Replay],
    steps: int,
    journal: Journal,
    stage: str,
) -> bool:
    """Train `parameters` on the teacher's pass `lesson(step)`. Says whether that helped on `checking`; if it
    did not, it is undone."""

    def check() -> float:
        return measure_quality(task, checking, copying=False).divergence or 0.0

    before, start = check(), snapshot(parameters)
    descent = Descent(parameters, RATE, steps)
    if saved := journal.read(stage):
        descent.load(saved)
    saved_at = time.monotonic()
    with descent.learning():
        for step in track(range(descent.step, steps), "Distilling"):
            teacher = lesson(step)
            expected = recorded_outputs(teacher)
            with torch.enable_grad():
                outputs = task.outputs(teacher.batch)
            outputs.backward(task.distribution.divergence_gradient(expected, outputs.detach()))
            nn.utils.clip_grad_norm_(descent.parameters, 1.0)
            descent.advance()
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES or step == steps - 1:
                journal.write(stage, descent.state())
                saved_at = time.monotonic()
    helped = check() < before
    if not helped:
        restore(parameters, start)
    return helped
