"""Open a model for a verb: the weights, then the tokenizer, then what sentence-transformers puts around them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from manyheads.compute.isolation import exclusive, isolated
from manyheads.errors import ManyheadsError
from manyheads.files.source import Source
from manyheads.loading.borrowing import borrowed
from manyheads.loading.checkpoint import Loaded, LoadOptions, load_model
from manyheads.loading.sentence_transformers import with_sentence_modules
from manyheads.loading.tokenizer import load_tokenizer, require_processor
from manyheads.models.kinds import LANGUAGE_MODELS, Kind, body_tensors, kind_of, kind_of_class
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.plan import read_record

ModelSource = str | PathLike[str] | torch.nn.Module

# The files of edited models that came from a loaded `SentenceTransformer`, to which no name leads.
_nameless_files: WeakKeyDictionary[torch.nn.Module, Source] = WeakKeyDictionary()


@contextmanager
def open_model(
    source: ModelSource,
    tokenizer: Any,
    load_options: LoadOptions,
    *,
    needs_text: bool = True,
    full_precision: bool = True,
) -> Iterator[HookedModel]:
    """The model, in evaluation mode and with frozen weights for as long as the context lasts.

    Without `needs_text`, a tokenizer that cannot be found is None. Half precision moves a head's scores enough to
    change its role, so only without `full_precision` does `auto` leave a model in it on an accelerator.
    """
    load_options = replace(load_options, full_precision=full_precision)
    with (
        reserved_model(source, tokenizer, load_options, needs_text=needs_text) as hooked,
        borrowed(hooked.model, load_options),
    ):
        yield hooked


@contextmanager
def reserved_model(
    source: ModelSource, tokenizer: Any, load_options: LoadOptions, *, needs_text: bool
) -> Iterator[HookedModel]:
    """The model in its own mode and dtype, which no verb in another thread touches for as long as the context lasts."""
    if isinstance(source, str | PathLike):
        name = fspath(source)
        loaded = load_model(name, load_options)
    else:
        loaded = _already_loaded(source, load_options)
        name = loaded.model.name_or_path or type(loaded.model).__name__
    model = loaded.model
    with exclusive(model), isolated():
        hooked = HookedModel(
            model, tokenizer, name, loaded.untrained, loaded.stored_dtype, loaded.notes, loaded.source
        )
        if tokenizer is None:
            try:
                hooked.tokenizer = load_tokenizer(
                    loaded.tokenizer_source, hooked, load_options.trust_remote_code
                )
            except ManyheadsError:
                if needs_text:
                    raise
        elif hooked.medium != Medium.TEXT:
            require_processor(hooked)
        if hooked.kind == Kind.CAUSAL and not hooked.causal:
            hooked.notes.append(
                f"{name} attends in both directions, so it sees each token that it is asked to predict. Its loss and "
                "perplexity, and any score made from them, say little."
            )
        # A model that the user has loaded with a task head costs no request to the Hub.
        nearby = isinstance(source, str | PathLike) or (hooked.source and hooked.source.is_folder)
        yield with_sentence_modules(hooked) if nearby or hooked.kind == Kind.FEATURES else hooked


def hooked_model(
    source: ModelSource, tokenizer: Any, load_options: LoadOptions, *, needs_text: bool
) -> HookedModel:
    """The model, for a caller that will not run it."""
    with reserved_model(source, tokenizer, load_options, needs_text=needs_text) as hooked:
        return hooked


def unwrap(model: Any) -> Any:
    """The transformers model itself, from inside DDP, `torch.compile` or PEFT."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise ManyheadsError(
            f"a model is a Hub name, a folder or a transformers model, not {type(model).__name__}"
        )
    return found


def pass_files_on(hooked: HookedModel, edited: torch.nn.Module) -> None:
    """So that the next verb on the edited model finds the same pooling and prompts."""
    if hooked.source and hooked.source.keeps:
        _nameless_files[edited] = hooked.source


def _already_loaded(given: Any, load_options: LoadOptions) -> Loaded:
    if load_options.revision:
        raise ManyheadsError(
            "a revision picks a version on the Hub, and this model is loaded already; leave it out"
        )
    model = unwrap(given)
    source = _sentence_transformer_files(given) or _nameless_files.get(model)
    if source is None and model.name_or_path:
        source = Source(model.name_or_path)
        if not source.is_folder:
            source = Source(model.name_or_path, (read_record(model.config) or {}).get("revision"))
    with exclusive(model):  # another verb may have it in another dtype just now
        return Loaded(model, model.dtype, _fresh_head(model), source, source)


def _sentence_transformer_files(model: Any) -> Source | None:
    """A loaded `SentenceTransformer` or `CrossEncoder` may differ from any checkpoint, so it describes itself."""
    if not any(ancestor.__module__.startswith("sentence_transformers") for ancestor in type(model).__mro__):
        return None
    folder = TemporaryDirectory(prefix="manyheads-")
    model.save(folder.name, create_model_card=False)
    for weights in Path(folder.name).glob("*.safetensors*"):
        weights.unlink()
    return Source(folder.name, keeps=folder)


def _fresh_head(model: Any) -> str | None:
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
