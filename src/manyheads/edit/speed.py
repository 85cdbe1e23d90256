"""Whether an edit may round its matrix products."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from manyheads.models.batch import Example
from manyheads.models.precision import RoughProducts, has_native_bfloat16
from manyheads.tasks.task import Task

_TOLERABLE_NOISE = 0.005  # nats a prediction

Fast = Callable[[], AbstractContextManager[Any]]


def fastest_products(task: Task, examples: Sequence[Example], seed: int) -> Fast:
    """bfloat16 products where the CPU has them and this model proves not to mind, and otherwise exact ones."""
    if not has_native_bfloat16(task.subject.device):
        return nullcontext
    [batch, *_] = task.subject.batches(task.posed(examples[:8], seed))
    exact = task.outputs(batch)
    with RoughProducts():
        noise = task.distribution.divergence(exact, task.outputs(batch)).mean()
    return RoughProducts if noise < _TOLERABLE_NOISE else nullcontext
