"""What is put on a user's model for the length of a context, and kept out of its copies.

`deepcopy` and `pickle` take a module's hooks along, and nothing would ever remove those. Both ask the module itself
for `__reduce_ex__`. So a module that has something attached answers with a twin from which all of it is taken off.
"""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from manyheads.errors import ManyheadsError

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)

# Hooks belong to a module and not to a thread, as torch's do: a streamer runs `generate` in another thread.
_lock = threading.RLock()
_open_contexts: list[tuple[nn.Module, str]] = []


@dataclass(eq=False)
class _PlainTwin:
    """Stands in for a module's `__reduce_ex__`."""

    module: nn.Module
    undo_steps: list[Callable[[Any], None]] = field(default_factory=list)

    def __call__(self, protocol: int) -> Any:
        twin = object.__new__(type(self.module))
        vars(twin).update(vars(self.module))
        del vars(twin)["__reduce_ex__"]
        for undo in reversed(self.undo_steps):
            undo(twin)
        # Later protocols insist that a copy has the class that the module has now.
        return twin.__reduce_ex__(1)


@contextmanager
def undone_in_copies(module: nn.Module, undo: Callable[[Any], None]) -> Iterator[None]:
    """Within this, the module is copied as `undo` leaves a shallow twin of it."""
    with _lock:
        plain = vars(module).setdefault("__reduce_ex__", _PlainTwin(module))
        plain.undo_steps.append(undo)
    try:
        yield
    finally:
        with _lock:
            plain.undo_steps.remove(undo)
            if not plain.undo_steps:
                vars(module).pop("__reduce_ex__", None)


def before_forward(module: nn.Module, hook: Callable[..., Any]) -> AbstractContextManager[None]:
    """A forward pre-hook, which is given the module, the arguments and the keywords."""
    return _registered(module, partial(module.register_forward_pre_hook, hook, with_kwargs=True))


def after_forward(module: nn.Module, hook: Callable[..., Any]) -> AbstractContextManager[None]:
    """A forward hook, which is given the module, the arguments and the output."""
    return _registered(module, partial(module.register_forward_hook, hook))


@contextmanager
def _registered(module: nn.Module, register: Callable[[], RemovableHandle]) -> Iterator[None]:
    def remove(twin: nn.Module) -> None:
        for name in _HOOK_TABLES:
            vars(twin)[name] = OrderedDict(vars(twin)[name])
            vars(twin)[name].pop(handle.id, None)

    with register() as handle, undone_in_copies(module, remove):
        yield


@contextmanager
def overridden(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Give this one module another attribute or method."""
    own = {name: vars(module)[name]} if name in vars(module) else {}

    def restore(target: nn.Module) -> None:
        vars(target).pop(name, None)
        vars(target).update(own)

    vars(module)[name] = value
    try:
        with undone_in_copies(module, restore):
            yield
    finally:
        restore(module)


class SharedSetup:
    """A setup that the first context on a module makes and the last one undoes, in whatever order they end."""

    def __init__(self, set_up: Callable[[Any], AbstractContextManager[Any]]) -> None:
        self._set_up = set_up
        self._entered: dict[nn.Module, tuple[Any, ExitStack]] = {}
        self._users: list[nn.Module] = []

    def get(self, module: nn.Module) -> Any:
        """What the module's setup yielded, or None if it has none now."""
        return self._entered.get(module, (None,))[0]

    @contextmanager
    def on(self, module: nn.Module) -> Iterator[Any]:
        with _lock:
            if module not in self._entered:
                stack = ExitStack()
                self._entered[module] = stack.enter_context(self._set_up(module)), stack
            self._users.append(module)
        try:
            yield self.get(module)
        finally:
            with _lock:
                self._users.remove(module)
                if module not in self._users:
                    self._entered.pop(module)[1].close()


@contextmanager
def user_context(verb: str, given: nn.Module, model: nn.Module) -> Iterator[None]:
    """What `capture`, `patch` and `mask` all do. `given` is the transformers `model`, or a wrapper around it."""
    entry = model, verb
    _open_contexts.append(entry)
    try:
        with _uncompiled(given), _warning_on_save.on(model):
            yield
    finally:
        _open_contexts.remove(entry)


def open_contexts(model: nn.Module, *, changes_only: bool = False) -> list[str]:
    """Which of `capture`, `patch` and `mask` the user has open on this model, or on one that shares its modules."""
    modules = set(model.modules())
    verbs = [verb for hooked, verb in list(_open_contexts) if not modules.isdisjoint(hooked.modules())]
    return [verb for verb in dict.fromkeys(verbs) if verb != "capture" or not changes_only]


def require_unhooked(model: nn.Module, job: str, *, changes_only: bool = False) -> None:
    """Refuse a job that would leave the user's hooks out of its result. With `changes_only`, `capture` may be open."""
    if verbs := open_contexts(model, changes_only=changes_only):
        raise ManyheadsError(
            f"{job} cannot work inside {' or '.join(verbs)}, whose hooks are no part of the weights; leave the "
            "`with` block first, and remove heads for good with prune(model, remove_heads=...)"
        )


def _saving_with_warning(model: Any) -> AbstractContextManager[None]:
    save = model.save_pretrained

    def save_pretrained(*arguments: Any, **keywords: Any) -> Any:
        # No refusal, since a `Trainer` that trains under a mask saves as it goes.
        if verbs := open_contexts(model, changes_only=True):
            warnings.warn(
                f"save_pretrained saves the weights alone, so the saved model runs without your {' or '.join(verbs)}; "
                "to remove heads for good, use manyheads.prune(model, remove_heads=...)",
                stacklevel=2,
            )
        return save(*arguments, **keywords)

    return overridden(model, "save_pretrained", save_pretrained)


_warning_on_save = SharedSetup(_saving_with_warning)


@contextmanager
def _uncompiled(model: nn.Module) -> Iterator[None]:
    """A graph that `torch.compile` has already made knows nothing of later hooks, so within this it is not used."""
    is_compiled = any(
        module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )
    with ExitStack() as stance:
        if is_compiled:
            stance.enter_context(torch.compiler.set_stance("force_eager"))
        yield
