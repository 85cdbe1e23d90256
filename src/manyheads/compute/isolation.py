"""Keep a verb apart from its caller's torch settings, and from verbs in other threads."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers.utils import logging

from manyheads.errors import ManyheadsError

# While transformers builds a model it swaps process-wide functions, weight tying among them, and the default dtype.
# Two builds that overlap put back each other's stand-ins, for good. So every build holds this.
BUILDING = threading.RLock()

_process_settings = ExitStack()  # undone when the last of the verbs that overlap has ended
_running_verbs = 0

_owners: dict[torch.nn.Module, int] = {}  # the thread that is using each model
_released = threading.Condition()


@contextmanager
def isolated() -> Iterator[None]:
    """Work quietly, without gradients and in the model's own dtype, whatever modes the caller has entered."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    with ExitStack() as modes:
        modes.enter_context(quietly())
        # A caller's `inference_mode` must not decide whether importance can be measured.
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.no_grad())
        modes.enter_context(torch.autocast("cpu", enabled=False))
        if accelerator is not None:
            modes.enter_context(torch.autocast(accelerator.type, enabled=False))
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' advice, and its progress bars unless a person is watching. New tensors are float32."""
    global _running_verbs
    with BUILDING:
        if not _running_verbs:
            _change_process_settings()
        _running_verbs += 1
    try:
        yield
    finally:
        with BUILDING:
            _running_verbs -= 1
            if not _running_verbs:
                _process_settings.close()


def _change_process_settings() -> None:
    _process_settings.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    _process_settings.callback(logging.set_verbosity, logging.get_verbosity())
    logging.set_verbosity_error()
    if logging.is_progress_bar_enabled() and not (sys.stderr and sys.stderr.isatty()):
        _process_settings.callback(logging.enable_progress_bar)
        logging.disable_progress_bar()


@contextmanager
def exclusive(model: Any) -> Iterator[None]:
    """Have the model to this thread alone. Another thread that asks for it waits."""
    me = threading.get_ident()

    def is_free() -> bool:
        return all(_owners.get(module, me) == me for module in (model, model.base_model))

    with _released:
        # Two threads that each hold one model and wait for the other's would wait for ever.
        if not is_free() and me in _owners.values():
            raise ManyheadsError(
                "another thread is using one of these models; let it finish, or give each thread its own copy"
            )
        _released.wait_for(is_free)
        taken = {model, model.base_model} - _owners.keys()
        _owners.update(dict.fromkeys(taken, me))
    try:
        yield
    finally:
        with _released:
            for module in taken:
                del _owners[module]
            _released.notify_all()
