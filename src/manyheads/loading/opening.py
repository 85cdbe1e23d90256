"""Open a model by name, or borrow one that the user has loaded and give it back as it was."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from manyheads.compute.devices import choose_device, choose_dtype
from manyheads.compute.half_weights import is_narrow
from manyheads.compute.isolation import exclusive, isolated
from manyheads.errors import ManyheadsError
from manyheads.loading.checkpoint import (
    Loaded,
    LoadOptions,
    body_tensors,
    load_model,
    load_processor,
    load_tokenizer,
)
from manyheads.loading.source import Source
from manyheads.models.kinds import LANGUAGE_MODELS, Kind, kind_of, kind_of_class
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.models.pooling import read_pooling
from manyheads.plan import read_record

ModelSource = str | PathLike[str] | torch.nn.Module

# The files of edited models that came from a loaded `SentenceTransformer`, to which no name leads.
_nameless_files: WeakKeyDictionary[torch.nn.Module, Source] = WeakKeyDictionary()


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
    with (
        reserved_model(source, tokenizer, load_options, needs_text=needs_text) as hooked,
        borrowed(hooked.model, load_options),
    ):
        yield hooked


@contextmanager
def reserved_model(
    source: ModelSource, tokenizer: Any, load_options: LoadOptions, *, needs_text: bool
) -> Iterator[HookedModel]:
    """The model as it is, which no verb in another thread touches for as long as the context lasts."""
    if isinstance(source, str | PathLike):
        name = fspath(source)
        loaded = load_model(name, load_options)
    else:
        loaded = _already_loaded(unwrap(source), load_options, _sentence_transformer_files(source))
        name = loaded.model.name_or_path or type(loaded.model).__name__
    with exclusive(loaded.model), isolated():
        hooked = HookedModel(
            loaded.model, tokenizer, name, loaded.untrained, loaded.stored_dtype, loaded.notes, loaded.source
        )
        if hooked.kind == Kind.CAUSAL and not hooked.causal:
            hooked.notes.append(
                f"{name} attends in both directions, so it sees each token that it is asked to predict. Its loss and "
                "perplexity, and any score made from them, say little."
            )
        if tokenizer is None:
            hooked.tokenizer = _find_tokenizer(loaded, hooked.medium, load_options, required=needs_text)
        elif hooked.medium != Medium.TEXT:
            _require_processor(hooked)
        yield _with_pooling(hooked)


def hooked_model(
    source: ModelSource, tokenizer: Any, load_options: LoadOptions, *, needs_text: bool
) -> HookedModel:
    """The model, for a caller that will not run it."""
    with reserved_model(source, tokenizer, load_options, needs_text=needs_text) as hooked:
        return hooked


def _require_processor(hooked: HookedModel) -> None:
    lacks_text = hooked.layers[-1].in_decoder and hooked.text_tokenizer is None
    if lacks_text or isinstance(hooked.tokenizer, PreTrainedTokenizerBase):
        raise ManyheadsError(
            f"{hooked.name} reads {hooked.medium}, so tokenizer= takes its whole processor, as AutoProcessor loads it"
        )


def _with_pooling(hooked: HookedModel) -> HookedModel:
    if hooked.kind != Kind.FEATURES or hooked.source is None:
        return hooked
    # The name of a model that was loaded earlier may lead nowhere now.
    if not hooked.source.is_reachable():
        return hooked
    try:
        pooling = read_pooling(hooked.source, hooked.tokenizer, hooked.d_model)
    except ManyheadsError as error:
        hooked.notes.append(f"It is treated as a {Kind.FEATURES}, not as a {Kind.EMBEDDING}: {error}.")
        return hooked
    return replace(hooked, pooling=pooling) if pooling else hooked


def _sentence_transformer_files(model: Any) -> Source | None:
    """A loaded `SentenceTransformer` or `CrossEncoder` may differ from any checkpoint, so it describes itself."""
    if not any(ancestor.__module__.startswith("sentence_transformers") for ancestor in type(model).__mro__):
        return None
    folder = TemporaryDirectory(prefix="manyheads-")
    model.save(folder.name, create_model_card=False)
    for weights in Path(folder.name).glob("*.safetensors*"):
        weights.unlink()
    return Source(folder.name, keeps=folder)


def pass_files_on(hooked: HookedModel, edited: torch.nn.Module) -> None:
    """So that the next verb on the edited model finds the same pooling and prompts."""
    if hooked.source and hooked.source.keeps:
        _nameless_files[edited] = hooked.source


def _already_loaded(model: Any, load_options: LoadOptions, source: Source | None) -> Loaded:
    if load_options.revision:
        raise ManyheadsError(
            "a revision picks a version on the Hub, and this model is loaded already; leave it out"
        )
    source = source or _nameless_files.get(model)
    if source is None and model.name_or_path:
        source = Source(model.name_or_path)
        if not source.is_folder:
            source = Source(model.name_or_path, (read_record(model.config) or {}).get("revision"))
    with exclusive(model):  # another verb may have it in another dtype just now
        return Loaded(model, model.dtype, fresh_head(model), source, source)


def _find_tokenizer(loaded: Loaded, medium: Medium, load_options: LoadOptions, *, required: bool) -> Any:
    try:
        if loaded.tokenizer_source is None:
            what = "tokenizer" if medium == Medium.TEXT else "processor"
            raise ManyheadsError(f"this model came from no checkpoint, so pass its {what} as tokenizer=")
        if medium != Medium.TEXT:
            return load_processor(loaded.tokenizer_source, load_options)
        return load_tokenizer(loaded.tokenizer_source, loaded.model.config, load_options)
    except ManyheadsError:
        if required:
            raise
        return None


def parameter_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """What each parameter is when transformers loads the model in `dtype`. T5's `wo` would overflow in float16."""
    kept = list(model._keep_in_fp32_modules_strict or ()) if dtype.itemsize < 4 else []
    if dtype == torch.float16:
        kept += model._keep_in_fp32_modules or ()
    return {
        name: torch.float32 if any(re.search(part.replace("*", ".*"), name) for part in kept) else dtype
        for name, _ in model.named_parameters(remove_duplicate=False)
    }


@contextmanager
def borrowed(model: Any, load_options: LoadOptions) -> Iterator[None]:
    device = model.device if load_options.device == "auto" else choose_device(load_options.device)
    dtype = choose_dtype(load_options.dtype, device, model.dtype)
    modes = {module: module.training for module in model.modules()}
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    as_wanted = load_options.device == "auto" and dtype == model.dtype
    fixed = as_wanted or is_quantised(model) or is_narrow(model)
    tensors = {} if fixed else dict(chain(model.named_parameters(), model.named_buffers()))
    originals = {tensor: tensor.data for tensor in tensors.values()}
    dtypes = parameter_dtypes(model, dtype)
    try:
        model.eval().requires_grad_(False)
        for name, tensor in tensors.items():
            destination = tensor.device if load_options.device == "auto" else device
            if destination.type != tensor.device.type:
                raise ManyheadsError(
                    f"the model is on {tensor.device}; move it to {device} first, or leave device out"
                )
            tensor.data = tensor.data.to(destination, dtypes.get(name, tensor.dtype))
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
    embedding = getattr(model.get_input_embeddings(), "weight", None)  # an image model has none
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
