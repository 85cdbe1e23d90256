"""A private copy of a model to edit, and the finished model that comes of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from manyheads.compute.devices import choose_device, choose_dtype, is_spread
from manyheads.compute.distributed import process_group
from manyheads.compute.onednn import fast_float32
from manyheads.compute.precision import fuse_activations
from manyheads.heads import HeadId
from manyheads.loading.borrowing import parameter_dtypes
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, pass_files_on, reserved_model
from manyheads.models.hooks.attached import require_unhooked
from manyheads.models.layers import plan_of
from manyheads.models.model import HookedModel
from manyheads.models.rebuilding import rebuilt, replace_in_place, stock_class_of
from manyheads.models.speech import list_timestamp_heads, timestamp_heads
from manyheads.models.weights.views import require_separable_heads, require_weights
from manyheads.runtimes.transformers.companions import Companions, find_companions
from manyheads.runtimes.transformers.configs import drop_fixed_cache
from manyheads.runtimes.transformers.formats import choose_format, current_format


@dataclass(frozen=True)
class _ParameterState:
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclass
class WorkingCopy:
    """Edits happen on `hooked`, in the dtype that computes best. The user's own model is never touched."""

    hooked: HookedModel
    states: dict[str, _ParameterState]  # what each parameter is given back
    training: bool
    replaces: Any  # the user's model, if the result is to take its place
    companions: Companions  # what comes along from the source, for `save_checkpoint`
    timestamp_heads: list[HeadId]  # those that a speech model reads word timestamps from

    def timestamp_warnings(self) -> list[str]:
        gone = [str(head) for head in self.timestamp_heads if head not in self.hooked.heads]
        if not gone:
            return []
        outcome = "no longer work" if len(gone) == len(self.timestamp_heads) else "now come from the others"
        return [f"Alignment heads were removed ({' '.join(gone)}), so word timestamps {outcome}."]

    def round_to_stored(self) -> None:
        """Round the weights as saving will, so that what is measured is what is saved."""
        for name, parameter in self.hooked.model.named_parameters():
            if parameter.dtype != self.states[name].dtype:
                parameter.copy_(parameter.to(self.states[name].dtype))

    def finish(self, entry: dict[str, Any]) -> tuple[Any, str]:
        """The edited model with `entry` added to its record, and the name of its format."""
        model, layers = self.hooked.model, self.hooked.layers
        chosen = choose_format(model, layers, self.hooked.name)
        chosen.config.manyheads["edits"].append(entry)
        if self.hooked.source and self.hooked.source.revision:
            chosen.config.manyheads["revision"] = self.hooked.source.revision
        first = next(iter(self.states.values()))
        spread = is_spread(model)

        def carry(name: str, tensor: Tensor) -> Tensor:
            if (state := self.states.get(name)) is None:
                return tensor if spread else tensor.to(first.device)
            return tensor.to(state.device, state.dtype)

        # One at a time, so that the model is never held in two dtypes at once.
        for name, parameter in model.named_parameters():
            parameter.data = carry(name, parameter.data)

        finished = rebuilt(model, layers, chosen.model_class, chosen.config, carry, chosen.replacements)
        for config in (
            finished.config,
            *(getattr(finished.config, name) for name in finished.config.sub_configs),
        ):
            if config is not None:
                config.dtype = first.dtype
        for name, parameter in finished.named_parameters():
            parameter.requires_grad_(self.states[name].requires_grad)
        if self.timestamp_heads:
            list_timestamp_heads(finished, layers, self.timestamp_heads)
        drop_fixed_cache(finished, plan_of(layers))
        finished.train(self.training)
        if self.replaces is None:
            pass_files_on(self.hooked, finished)
            return finished, chosen.name
        replace_in_place(self.replaces, finished)
        return self.replaces, chosen.name


@contextmanager
def working_copy(
    source: ModelSource,
    tokenizer: Any,
    load_options: LoadOptions,
    job: str,
    *,
    inplace: bool,
    needs_text: bool,
    edits_all: bool = False,
) -> Iterator[WorkingCopy]:
    named = isinstance(source, str | PathLike)
    with process_group(), reserved_model(source, tokenizer, load_options, needs_text=needs_text) as hooked:
        model = hooked.model
        require_unhooked(model, job, changes_only=True)
        require_weights(hooked, job)
        if job in ("prune", "share"):
            require_separable_heads(hooked, job)
        stock_class_of(model)
        stored = parameter_dtypes(model, hooked.stored_dtype) if named else {}
        states = {
            name: _ParameterState(stored.get(name, tensor.dtype), tensor.device, tensor.requires_grad)
            for name, tensor in model.named_parameters(remove_duplicate=False)
        }
        training = model.training
        if not named:
            shared = (
                inplace and not edits_all and not hooked.embeds_text
            )  # an embedding model's fit trains its MLPs
            hooked = replace(hooked, model=_copied_model(hooked, load_options, shared=shared))
        if torch.promote_types(hooked.model.dtype, hooked.stored_dtype) != hooked.model.dtype:
            hooked.notes.append(
                f"The edit computed in {hooked.model.dtype}, so every weight is rounded to that, though it is kept "
                f"as {hooked.stored_dtype}."
            )
        if hooked.untrained:
            hooked.notes.append(f"Train the edited model before you use its outputs: {hooked.untrained}.")
        companions = find_companions(hooked)
        hooked.notes += companions.notes
        fuse_activations(hooked.model.eval().requires_grad_(False))
        replaces = model if inplace and not named else None
        timing = timestamp_heads(hooked.model, hooked.layers)
        with fast_float32(hooked.model):
            yield WorkingCopy(hooked, states, training, replaces, companions, timing)


def scratch_copy(hooked: HookedModel) -> HookedModel:
    """A model whose attention can be edited freely, and which shares all other weights with this one."""
    require_weights(hooked, "prune")
    require_separable_heads(hooked, "prune")
    chosen = current_format(hooked.model)
    model = rebuilt(hooked.model, hooked.layers, chosen.model_class, chosen.config, lambda _, tensor: tensor)
    fuse_activations(model)
    return replace(hooked, model=model)


def _copied_model(hooked: HookedModel, load_options: LoadOptions, *, shared: bool) -> Any:
    model = hooked.model
    device = None if load_options.device == "auto" else choose_device(load_options.device)
    dtype = choose_dtype(load_options.dtype, device or model.device, model.dtype)
    dtypes = parameter_dtypes(model, dtype)

    def carry(name: str, tensor: Tensor) -> Tensor:
        return tensor.to(device, dtypes.get(name, tensor.dtype), copy=not shared)

    chosen = current_format(model)
    return rebuilt(model, hooked.layers, chosen.model_class, chosen.config, carry)
