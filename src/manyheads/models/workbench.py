"""A private copy of a model to edit, and the finished model that comes of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from manyheads.models.forms import choose_form, present_form
from manyheads.models.loading import Loading, quietly
from manyheads.models.opening import ModelSource, subject_of
from manyheads.models.placement import choose_device, choose_dtype
from manyheads.models.precision import fuse_activations
from manyheads.models.rebuilding import become, rebuilt, stock_class_of
from manyheads.models.spreading import is_spread
from manyheads.models.subject import Subject
from manyheads.models.team import together
from manyheads.models.weights import require_weights


@dataclass(frozen=True)
class _Setting:
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclass
class Workbench:
    """Edits happen on `subject`, in the dtype that computes best. The user's own model is never touched."""

    subject: Subject
    settings: dict[str, _Setting]  # what each parameter is given back
    training: bool
    replaces: Any  # the user's model, if the result is to take its place

    def round_to_stored(self) -> None:
        """Round the weights as saving will, so that what is measured is what is saved."""
        for name, parameter in self.subject.model.named_parameters():
            if parameter.dtype != self.settings[name].dtype:
                parameter.copy_(parameter.to(self.settings[name].dtype))

    def finish(self, entry: dict[str, Any]) -> tuple[Any, str]:
        """The edited model with `entry` added to its record, and the name of its form."""
        model, layers = self.subject.model, self.subject.layers
        form = choose_form(model, layers, self.subject.name)
        form.config.manyheads["edits"].append(entry)
        first = next(iter(self.settings.values()))

        spread = is_spread(model)

        def carry(name: str, tensor: Tensor) -> Tensor:
            if (setting := self.settings.get(name)) is None:
                return tensor if spread else tensor.to(first.device)
            return tensor.to(setting.device, setting.dtype)

        # One at a time, so that the model is never held in two dtypes at once.
        for name, parameter in model.named_parameters():
            parameter.data = carry(name, parameter.data)

        finished = rebuilt(model, layers, form.model_class, form.config, carry, form.replacements)
        finished.config.dtype = first.dtype
        for name, parameter in finished.named_parameters():
            parameter.requires_grad_(self.settings[name].requires_grad)
        finished.train(self.training)
        if self.replaces is None:
            return finished, form.name
        become(self.replaces, finished)
        return self.replaces, form.name


@contextmanager
def workbench(
    source: ModelSource,
    tokenizer: Any,
    loading: Loading,
    job: str,
    *,
    inplace: bool,
    needs_text: bool,
    edits_all: bool = False,
) -> Iterator[Workbench]:
    named = isinstance(source, str | PathLike)
    with together(), quietly(), torch.inference_mode(False), torch.no_grad():
        subject = subject_of(source, tokenizer, loading, needs_text=needs_text)
        model = subject.model
        require_weights(subject, job)
        stock_class_of(model)
        settings = {
            key: _Setting(subject.stored_dtype if named else each.dtype, each.device, each.requires_grad)
            for key, each in model.named_parameters(remove_duplicate=False)
        }
        training = model.training
        if not named:
            subject = replace(
                subject, model=_working_copy(subject, loading, shared=inplace and not edits_all)
            )
        fuse_activations(subject.model.eval().requires_grad_(False))
        yield Workbench(subject, settings, training, model if inplace and not named else None)


def scratch_copy(subject: Subject) -> Subject:
    """A subject whose attention can be edited freely, and which shares all other weights with this one."""
    require_weights(subject, "prune")
    form = present_form(subject.model)
    model = rebuilt(subject.model, subject.layers, form.model_class, form.config, lambda _, tensor: tensor)
    fuse_activations(model)
    return replace(subject, model=model)


def _working_copy(subject: Subject, loading: Loading, *, shared: bool) -> Any:
    model = subject.model
    device = None if loading.device == "auto" else choose_device(loading.device)
    dtype = choose_dtype(loading.dtype, device or model.device, model.dtype)
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def carry(name: str, tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if name in parameters else tensor.dtype, copy=not shared)

    form = present_form(model)
    return rebuilt(model, subject.layers, form.model_class, form.config, carry)
