"""Build a model again around the same weights, under another config or class."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from manyheads.compute.devices import spread_like
from manyheads.compute.isolation import BUILDING
from manyheads.errors import ManyheadsError
from manyheads.modeling import modeling_manyheads as bundled
from manyheads.models.discovery import find_layers
from manyheads.models.layers import Layer
from manyheads.models.weights.views import attention_parameters, bias_columns, read_weights, write_weights


def stock_class_of(model: Any) -> Any:
    own = type(model)
    stock = own.__mro__[1] if own.__name__.startswith(bundled.PREFIX) else own
    if not stock.__module__.startswith("transformers.models."):
        raise ManyheadsError(
            f"{own.__name__} is not a class of transformers, so an edited copy could not be loaded again; "
            "edit the stock model inside it"
        )
    return stock


def resting_buffers(model: Any) -> dict[str, Tensor]:
    """The buffers as they were built. Dynamic and long RoPE change their frequencies after a long input."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for name, buffer in buffers.items():
        if name.endswith("original_inv_freq"):
            buffers[name.removesuffix("original_inv_freq") + "inv_freq"] = buffer.clone()
    return buffers


def rebuilt(
    model: Any,
    layers: Sequence[Layer],
    model_class: Any,
    config: Any,
    carry: Callable[[str, Tensor], Tensor],
    replacements: Mapping[str, Tensor] | None = None,
) -> Any:
    """A model without the user's hooks, whose tensors are `carry(name, tensor)`, but for fresh attention weights."""
    with BUILDING, torch.device("meta"):
        new = model_class(config)
    replacements = replacements or {}
    fresh = {parameter for layer in layers for parameter in attention_parameters(layer)}
    made: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    tensors = dict(model.named_parameters(remove_duplicate=False)) | resting_buffers(model)
    for name, old in {**replacements, **tensors}.items():
        path, _, leaf = name.rpartition(".")
        parent = new.get_submodule(path)
        if old not in made:
            data = replacements.get(name, old.detach())
            if old in fresh:
                data = carry(name, data.new_empty(0)).new_empty(getattr(parent, leaf).shape)
            else:
                transposed = isinstance(parent, Conv1D) != isinstance(model.get_submodule(path), Conv1D)
                data = carry(name, data.t().contiguous() if transposed else data)
            made[old] = nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data
        setattr(parent, leaf, made[old])
    for name, _ in list(new.base_model.named_children()):
        if getattr(model.base_model, name) is None:  # left out by an argument, as a pooler can be
            setattr(new.base_model, name, None)
    for old_layer, new_layer in zip(layers, find_layers(new), strict=True):
        write_weights(new_layer, replace(read_weights(old_layer), bias_columns=bias_columns(new_layer)))
    if model.can_generate():
        new.generation_config = copy.deepcopy(model.generation_config)
    spread_like(new, model)
    return new.train(model.training)


def replace_in_place(model: Any, edited: Any) -> None:
    """Turn the user's own object into `edited`. Their hooks stay on the modules of the same names."""
    modules = dict(edited.named_modules())
    # Accelerate's hooks are bound to the object that they were put on.
    remove_hook_from_module(model, recurse=True)
    remove_hook_from_module(edited, recurse=True)
    for name, old in model.named_modules():
        if name in modules:
            vars(modules[name]).update({key: value for key, value in vars(old).items() if "_hook" in key})
    model.__class__ = type(edited)
    model.__dict__ = vars(edited)
    spread_like(model, edited)
