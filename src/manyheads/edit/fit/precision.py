"""Whether an edit may round its matrix products."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from manyheads.evaluation.task import Task
from manyheads.models.batch import Example
from manyheads.runtime.precision import BFloat16Matmul, has_native_bfloat16

_TOLERABLE_NOISE = 0.005  # nats a prediction

MatmulPrecision = Callable[[], AbstractContextManager[Any]]


def choose_precision(task: Task, examples: Sequence[Example], seed: int) -> MatmulPrecision:
    """bfloat16 products where the CPU has them and this model proves not to mind, and otherwise exact ones."""
    if not has_native_bfloat16(task.hooked.device):
        return nullcontext
    [batch, *_] = task.hooked.batches(task.with_targets(examples[:8], seed))
    exact = task.outputs(batch)
    with BFloat16Matmul():
        noise = task.distribution.divergence(exact, task.outputs(batch)).mean()
    return BFloat16Matmul if noise < _TOLERABLE_NOISE else nullcontext
