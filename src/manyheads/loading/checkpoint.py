"""From a name to a transformers model: its config, its class, its place in memory, its weights, and any adapter."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from manyheads.compute.devices import choose_device, choose_dtype
from manyheads.compute.half_weights import HALF_PRECISION
from manyheads.compute.isolation import BUILDING, isolated
from manyheads.errors import ManyheadsError
from manyheads.files.config import is_adapter, read_config
from manyheads.files.source import Source
from manyheads.loading.adapters import Adapter
from manyheads.loading.config import choose_class, load_config
from manyheads.loading.placement import place
from manyheads.models.kinds import body_tensors

# Masks and tables that many published checkpoints hold, and in which nothing is learned.
OLD_BUFFERS = re.compile(r"(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$")


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model that is given by name, and where any model computes."""

    device: str = "auto"
    dtype: str | torch.dtype = "auto"
    trust_remote_code: bool = False
    revision: str | None = None  # a branch, a tag or a commit on the Hub
    # No weight will be changed or saved, so a large model's may stay as they are stored.
    read_only: bool = False
    full_precision: bool = False  # `auto` means float32 on an accelerator too

    def among(self, models: Sequence[Any]) -> list["LoadOptions"]:
        """The options for each of several models. The revision goes to those on the Hub, if any is."""
        on_hub = [
            isinstance(model, str | PathLike) and not Source(fspath(model)).is_folder for model in models
        ]
        return [self if named or not any(on_hub) else replace(self, revision=None) for named in on_hub]


@dataclass(frozen=True)
class Loaded:
    model: Any
    stored_dtype: torch.dtype
    untrained: str | None  # why its task head's outputs mean nothing, if so
    source: Source | None  # of the weights; for an adapter, its base model
    tokenizer_source: Source | None
    notes: list[str] = field(default_factory=list)


def load_model(name: str, load_options: LoadOptions, *, check_memory: bool = True) -> Loaded:
    if Path(name).is_file():
        raise ManyheadsError(f"{name} is a file; a model is a folder with config.json in it, or a Hub name")
    source = Source(name, load_options.revision)
    fields = read_config(name, source.revision)
    with isolated():
        if not is_adapter(fields):
            return _load_checkpoint(source, fields, load_options, None, check_memory)
        adapter = Adapter.read(source)
        try:
            fields = read_config(adapter.base.name, adapter.base.revision)
            base = _load_checkpoint(adapter.base, fields, load_options, adapter, check_memory)
        except ManyheadsError as error:
            raise ManyheadsError(f"{name} is an adapter, and its base model did not load: {error}") from error
        with source.reading("adapter"):
            return replace(
                base,
                model=adapter.merge_into(base.model),
                tokenizer_source=source if source.fetch("tokenizer_config.json") else base.source,
                notes=[f"{name} is an adapter, so it was merged into {adapter.base.name}.", *base.notes],
            )


def stored_tensors(source: Source) -> dict[str, Tensor]:
    """The name, shape and dtype of every tensor in the weight files, without the values."""
    tensors = {}
    with source.reading("weights"):
        for path in source.weight_files():
            tensors.update(load_state_dict(str(path), map_location="meta"))
    return tensors


def _load_checkpoint(
    source: Source, fields: dict[str, Any], options: LoadOptions, adapter: Adapter | None, check_memory: bool
) -> Loaded:
    device = choose_device(options.device)
    config = load_config(source, fields, options.trust_remote_code)
    if adapter:
        adapter.configure(config)
    model_class = choose_class(config, options.trust_remote_code)

    stored_dtype = config.dtype
    if not isinstance(stored_dtype, torch.dtype):
        stored_dtype = next(iter(_dtypes(stored_tensors(source))), torch.float32)
    # Quantised layers have kernels for half precision alone.
    full_precision = options.full_precision and "quantization_config" not in config
    dtype = choose_dtype(options.dtype, device, stored_dtype, full_precision=full_precision)
    may_stay = (
        stored_dtype in HALF_PRECISION and options.read_only and options.dtype == "auto" and not adapter
    )
    placed = partial(place, model_class, config, device, dtype, may_spread=options.device == "auto")

    with BUILDING, source.reading("weights"):
        # A model that cannot fit is refused before its weights are downloaded.
        placement = (
            placed(may_stay_in=stored_dtype if may_stay else None) if check_memory else {"dtype": dtype}
        )
        stored = stored_tensors(source)
        if not stored and "transformers_weights" not in config:
            raise ManyheadsError(
                f"{source.name} has neither model.safetensors nor pytorch_model.bin; give the PyTorch checkpoint, "
                "not a GGUF, ONNX or TensorFlow export of it"
            )
        if placement["dtype"] != dtype and _dtypes(stored) != [stored_dtype]:
            placement = placed(may_stay_in=None)  # some tensors would be rounded
        model, report = model_class.from_pretrained(
            source.location,
            **source.arguments,
            **placement,
            config=config,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that our error can name the tensor
        )
    if source.subfolder:
        model.name_or_path = model.config.name_or_path = source.name
    untrained = _require_whole(model, source.name, report, adapter)
    notes = _unused_tensor_notes(model, source.name, stored, report["unexpected_keys"])
    return Loaded(model, stored_dtype, untrained, source, source, notes)


def _dtypes(tensors: dict[str, Tensor]) -> list[torch.dtype]:
    """Those of the learned numbers, with the commonest first."""
    sizes: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not OLD_BUFFERS.search(name):
            sizes[tensor.dtype] += tensor.numel()
    return [dtype for dtype, _ in sizes.most_common()]


def _require_whole(model: Any, name: str, report: dict[str, Any], adapter: Adapter | None) -> str | None:
    """A checkpoint may lack its task head and nothing else. Returns why the head is untrained, if it does."""
    for key, found, wanted in sorted(report["mismatched_keys"]):
        if not (adapter and adapter.supplies(key)):
            raise ManyheadsError(
                f"{name} is damaged: {key} has the shape {tuple(found)}, and its config.json asks for {tuple(wanted)}"
            )
    missing = [key for key in sorted(report["missing_keys"]) if not (adapter and adapter.supplies(key))]
    if lost := sorted(body_tensors(model).intersection(missing)):
        raise ManyheadsError(
            f"{name} is damaged: it lacks {len(lost)} tensors, such as {lost[0]}; download it again"
        )
    return f"the checkpoint lacks {missing[0]}, so its task head is untrained" if missing else None


def _unused_tensor_notes(model: Any, name: str, stored: dict[str, Tensor], unexpected: set[str]) -> list[str]:
    # A class lists tensors that it drops without even a report, such as the layers that predict further tokens.
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    dropped = {key for key in stored if any(re.search(pattern, key) for pattern in patterns)}
    unused = sorted(
        key for key in {*unexpected, *dropped} - model.state_dict().keys() if not OLD_BUFFERS.search(key)
    )
    if not unused:
        return []
    named = ", ".join(unused[:4]) + (f" and {len(unused) - 4} more" if len(unused) > 4 else "")
    return [f"{name} holds tensors that {type(model).__name__} does not use: {named}. They were not loaded."]
