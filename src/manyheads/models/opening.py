"""Open a model by name, or borrow one that the user has loaded and give it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from os import PathLike, fspath
from typing import Any

import torch
from transformers import PreTrainedModel

from manyheads.errors import ManyheadsError
from manyheads.models.kinds import LANGUAGE_MODELS, Kind, kind_of, kind_of_class
from manyheads.models.loading import LoadOptions, body_tensors, load_model, load_tokenizer, quietly
from manyheads.models.model import HookedModel
from manyheads.runtime.devices import choose_device, choose_dtype

ModelSource = str | PathLike[str] | torch.nn.Module


def unwrap(model: Any) -> Any:
    """The transformers model itself, from inside DDP, `torch.compile` or PEFT."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise ManyheadsError(
            f"a model is a Hub name, a folder or a transformers model, not {type(model).__name__}"
        )
    return found


@contextmanager
def open_model(
    source: ModelSource, tokenizer: Any, load_options: LoadOptions, *, needs_text: bool = True
) -> Iterator[HookedModel]:
    """The model, in evaluation mode and with frozen weights for as long as the context lasts.

    Without `needs_text`, a tokenizer that cannot be found is None.
    """
    hooked = hooked_model(source, tokenizer, load_options, needs_text=needs_text)
    with quietly(), borrowed(hooked.model, load_options):
        yield hooked


def hooked_model(
    source: ModelSource, tokenizer: Any, load_options: LoadOptions, *, needs_text: bool
) -> HookedModel:
    if isinstance(source, str | PathLike):
        name = fspath(source)
        with torch.inference_mode(False):
            loaded = load_model(name, load_options)
        model, untrained, dtype = loaded.model, loaded.untrained, loaded.stored_dtype
    else:
        model = unwrap(source)
        name, untrained, dtype = model.name_or_path or type(model).__name__, fresh_head(model), model.dtype
    with quietly():
        hooked = HookedModel(model, tokenizer, name, untrained, dtype)
    if tokenizer is None:
        hooked.tokenizer = _find_tokenizer(model, load_options, required=needs_text)
    return hooked


def _find_tokenizer(model: Any, load_options: LoadOptions, *, required: bool) -> Any:
    try:
        if not model.name_or_path:
            raise ManyheadsError("this model came from no checkpoint, so pass its tokenizer as tokenizer=")
        return load_tokenizer(model.name_or_path, model.config, load_options)
    except ManyheadsError:
        if required:
            raise
        return None


@contextmanager
def borrowed(model: Any, load_options: LoadOptions) -> Iterator[None]:
    device = model.device if load_options.device == "auto" else choose_device(load_options.device)
    dtype = choose_dtype(load_options.dtype, device, model.dtype)
    modes = {module: module.training for module in model.modules()}
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    fixed = is_quantised(model) or (load_options.device == "auto" and dtype == model.dtype)
    originals = (
        {} if fixed else {tensor: tensor.data for tensor in chain(model.parameters(), model.buffers())}
    )
    try:
        model.eval().requires_grad_(False)
        for tensor, data in originals.items():
            destination = data.device if load_options.device == "auto" else device
            moved = data.to(destination, dtype if isinstance(tensor, torch.nn.Parameter) else data.dtype)
            if moved.device.type != data.device.type:
                raise ManyheadsError(
                    f"the model is on {data.device}; move it to {device} first, or leave device out"
                )
            tensor.data = moved
        # A caller's `no_grad` or `inference_mode` must not decide whether importance can be measured.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for tensor, data in originals.items():
            tensor.data = data
        for parameter, requires_grad in trainable.items():
            parameter.requires_grad_(requires_grad)
        for module, training in modes.items():
            module.training = training


def is_quantised(model: Any) -> bool:
    return getattr(model.config, "quantization_config", None) is not None or any(
        not parameter.is_floating_point() or parameter.dtype.itemsize < 2 for parameter in model.parameters()
    )


def fresh_head(model: Any) -> str | None:
    """Say so if a loaded model's task head was not in its checkpoint and shows no sign of training since."""
    saved_as = (model.config.architectures or [""])[0]
    saved_kind, kind = kind_of_class(saved_as), kind_of_class(type(model).__name__)
    if (
        not model.name_or_path
        or None in (saved_kind, kind)
        or saved_kind == kind
        or kind_of(model) == Kind.FEATURES
    ):
        return None
    body = body_tensors(model)
    embedding = model.get_input_embeddings().weight
    head = {
        name: parameter
        for name, parameter in model.named_parameters()
        if name not in body and "pooler" not in name and parameter is not embedding
    }
    if kind in LANGUAGE_MODELS and not head:
        return None
    if any(parameter.any() for name, parameter in head.items() if name.endswith("bias")):
        return None
    return (
        f"{model.name_or_path} was saved as {saved_as}, so its task head is untrained (if you have trained it "
        "since, save the model and open that folder)"
    )
