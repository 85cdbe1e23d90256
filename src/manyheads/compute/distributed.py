"""Split data over launched processes, each of which holds the whole model. Alone, all of this does nothing."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from operator import add
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from accelerate.utils import reduce as all_reduce
from torch import nn

from manyheads.errors import ManyheadsError
from manyheads.launch import process_count, torch_environment
from manyheads.progress import track

Value = TypeVar("Value")

_state: ContextVar[Any] = ContextVar("distributed", default=None)


@contextmanager
def process_group() -> Iterator[None]:
    """Every process must enter this and do the same. Outside it, as in a Trainer's callback, each works alone."""
    state = None
    if process_count() > 1:
        if not torch.distributed.is_initialized():
            os.environ.update(torch_environment())
            if "MASTER_ADDR" not in os.environ:
                raise ManyheadsError(
                    f"this is one of {process_count()} launched processes, which may be on several machines; set "
                    "MASTER_ADDR to the address of the first one's machine"
                )
        # Accelerate joins processes on CPUs only when it is told to.
        state = PartialState(cpu=not torch.accelerator.is_available())
    token = _state.set(state)
    try:
        yield
    finally:
        _state.reset(token)


def world_size() -> int:
    state = _state.get()
    return 1 if state is None else state.num_processes


def local_device() -> torch.device | None:
    return None if world_size() == 1 else _state.get().device


def shard(items: Sequence[Value]) -> dict[int, Value]:
    """This process's share of `items`, by their indices."""
    first = 0 if world_size() == 1 else _state.get().process_index
    return {index: items[index] for index in range(first, len(items), world_size())}


def all_gather(value: Value) -> list[Value]:
    """Every process's `value`, in one order. Tensors in it must be on the CPU."""
    return [value] if world_size() == 1 else gather_object([value])


def all_sum(value: Value) -> Value:
    return reduce(add, all_gather(value))


def sharded_batches(
    batches: Sequence[Value], seed: int, description: str
) -> Iterator[tuple[Value, torch.Generator]]:
    """This process's batches, each with random numbers that do not depend on who took it."""
    for index, batch in track(shard(batches).items(), description):
        yield batch, torch.Generator().manual_seed(zlib.crc32(f"{seed} {index}".encode()))


def sum_gradients(parameters: Sequence[nn.Parameter]) -> None:
    if world_size() == 1:
        return
    for parameter in parameters:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = all_reduce(gradient.to(local_device()), "sum").to(parameter.device)


def on_main(work: Callable[[], Value]) -> Value:
    """Only the first process does this, as with files. All get its answer, or its refusal."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if _state.get().is_main_process:
        try:
            outcome[0] = work()
        except ManyheadsError as error:
            outcome[1] = str(error)
    answer, refusal = broadcast_object_list(outcome)
    if refusal is not None:
        raise ManyheadsError(refusal)
    return answer
