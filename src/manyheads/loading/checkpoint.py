"""Load a checkpoint and its tokenizer, and say what of the checkpoint went unused."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from manyheads.compute.devices import choose_device, choose_dtype
from manyheads.compute.half_weights import widen_all_but_matrices
from manyheads.compute.isolation import BUILDING, isolated
from manyheads.errors import ManyheadsError
from manyheads.files.config import read_adapter_config, read_config
from manyheads.loading.adapters import Adapter
from manyheads.loading.errors import explained
from manyheads.loading.placement import place, suits_narrow_weights
from manyheads.loading.source import Source
from manyheads.modeling import modeling_manyheads as bundled
from manyheads.models.families import BUNDLED_PREFIX, family_name, family_named, is_bundled
from manyheads.models.kinds import AUTO_CLASSES
from manyheads.plan import read_record

# Masks and tables that older releases of transformers saved, and that hold nothing learned.
_OLD_BUFFERS = re.compile(r"(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$")


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model that is given by name."""

    device: str = "auto"
    dtype: str | torch.dtype = "auto"
    trust_remote_code: bool = False
    revision: str | None = None  # a branch, a tag or a commit on the Hub
    # No weight will be changed or saved, so a large model's may stay as they are stored.
    read_only: bool = False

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
    source = Source(name, load_options.revision)
    if Path(name).is_file():
        raise ManyheadsError(f"{name} is a file; a model is a folder with config.json in it, or a Hub name")
    with isolated():
        if read_adapter_config(name, source.revision) is None:
            return _load_checkpoint(source, load_options, None, check_memory)
        with explained("adapter", source):
            adapter = Adapter.read(source)
        try:
            base = _load_checkpoint(adapter.base, load_options, adapter, check_memory)
        except ManyheadsError as error:
            raise ManyheadsError(f"{name} is an adapter, and its base model did not load: {error}") from error
        with explained("adapter", source):
            return replace(
                base,
                model=adapter.merge_into(base.model),
                tokenizer_source=source if source.fetch("tokenizer_config.json") else base.source,
                notes=[f"{name} is an adapter, so it was merged into {adapter.base.name}.", *base.notes],
            )


def load_tokenizer(source: Source, config: Any, load_options: LoadOptions) -> Any:
    if is_bundled(config):
        config = transformers.CONFIG_MAPPING[family_name(config.model_type)]()
    with isolated(), explained("tokenizer", source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.location,
            config=config,
            trust_remote_code=load_options.trust_remote_code,
            **source.arguments,
        )
    # Given no tokenizer files, transformers builds an empty tokenizer without complaint.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ManyheadsError(f"{source.name} has no tokenizer files; add them with tokenizer.save_pretrained")
    return tokenizer


def load_processor(source: Source, load_options: LoadOptions) -> Any:
    """What turns images or sound into a model's inputs."""
    with isolated(), explained("processor", source):
        return transformers.AutoProcessor.from_pretrained(
            source.location, trust_remote_code=load_options.trust_remote_code, **source.arguments
        )


def body_tensors(model: Any) -> set[str]:
    """The names of the tensors below the task head. A pooler counts as part of the head."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    return {
        key
        for key in model.state_dict()
        if key.startswith(prefix) and "pooler" not in key and "lm_head" not in key
    }


def _load_checkpoint(
    source: Source, load_options: LoadOptions, adapter: Adapter | None, check_memory: bool
) -> Loaded:
    device = choose_device(load_options.device)
    config = _load_config(source, load_options)
    if adapter:
        adapter.configure(config)
    elif _is_headless_embedder(source, config):
        config.architectures = [AUTO_CLASSES["AutoModel"][1][config.model_type]]
    stored_dtype = config.dtype
    if not isinstance(stored_dtype, torch.dtype):
        with explained("weights", source):
            stored_dtype = _commonest_dtype(source.stored_tensors())
    dtype = choose_dtype(load_options.dtype, device, stored_dtype)
    model_class = _model_class(config, load_options)
    with BUILDING, explained("weights", source):
        may_be_narrow = load_options.read_only and load_options.dtype == "auto" and adapter is None
        narrow = may_be_narrow and suits_narrow_weights(model_class, config, source, stored_dtype, device)
        placement = {}
        if check_memory:
            may_spread = load_options.device == "auto"
            placement = place(model_class, config, dtype, device, may_spread=may_spread, narrow=narrow)
        model, report = model_class.from_pretrained(
            source.location,
            **source.arguments,
            config=config,
            dtype=stored_dtype if narrow else dtype,
            **placement,
            trust_remote_code=load_options.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the error below can name the tensor
        )
        stored = source.stored_tensors()
    if source.subfolder:
        model.name_or_path = model.config.name_or_path = source.name
    missing = [key for key in sorted(report["missing_keys"]) if not (adapter and adapter.supplies(key))]
    mismatched = [
        entry for entry in report["mismatched_keys"] if not (adapter and adapter.supplies(entry[0]))
    ]
    _require_whole(model, source.name, missing, mismatched)
    untrained = f"the checkpoint lacks {missing[0]}, so its task head is untrained" if missing else None
    notes = _unused_tensor_notes(model, source.name, stored, report["unexpected_keys"])
    if narrow:
        widen_all_but_matrices(model)
        model.config.dtype = dtype
    return Loaded(model, stored_dtype, untrained, source, source, notes)


def _load_config(source: Source, load_options: LoadOptions) -> Any:
    fields = read_config(source.name, source.revision)
    model_type = str(fields.get("model_type"))
    family = family_named(model_type, (fields.get("text_config") or {}).get("model_type"))
    with explained("config", source):
        if family and model_type.startswith(BUNDLED_PREFIX):
            # Our own copy of the bundled file serves, so the folder's code never runs.
            stock = transformers.CONFIG_MAPPING[family_name(model_type)]
            config = bundled.reshaped_class(stock).from_pretrained(source.location, **source.arguments)
            config.name_or_path = source.location
            if record := read_record(config):
                # The table knows them, whatever the record says. The first release's records hold none.
                record["traits"] = asdict(family.traits)
        elif model_type in transformers.CONFIG_MAPPING or load_options.trust_remote_code:
            config = transformers.AutoConfig.from_pretrained(
                source.location, trust_remote_code=load_options.trust_remote_code, **source.arguments
            )
        else:
            raise ManyheadsError(_unknown_type(source.name, fields))
    read_record(config)
    return config


def _is_headless_embedder(source: Source, config: Any) -> bool:
    """Some sentence-transformers checkpoints, such as all-mpnet-base-v2, name a task head that they do not hold."""
    base_name = AUTO_CLASSES["AutoModel"][1].get(config.model_type)
    if not isinstance(base_name, str) or config.architectures == [base_name]:
        return False
    with explained("weights", source):
        if source.fetch("modules.json") is None:
            return False
        # Beside a task head, the base model's tensors would be saved under its prefix.
        prefix = f"{getattr(transformers, base_name).base_model_prefix}."
        return not any(name.startswith(prefix) for name in source.stored_tensors())


def _unknown_type(name: str, fields: dict[str, Any]) -> str:
    if "model_type" not in fields:
        return f"the config.json of {name} has no model_type; give a checkpoint that transformers saved"
    if fields["model_type"] != family_name(str(fields["model_type"])):
        remedy = "upgrade manyheads"
    elif "auto_map" in fields:
        remedy = "pass --trust-remote-code if you trust its code"
    else:
        remedy = "upgrade it"
    return f"{name} has the model_type {fields['model_type']!r}, which transformers lacks; {remedy}"


def _require_whole(model: Any, name: str, missing: list[str], mismatched: list[Any]) -> None:
    if mismatched:
        key, found, wanted = min(mismatched)
        raise ManyheadsError(
            f"{name} is damaged: {key} has the shape {tuple(found)}, and its config.json asks for {tuple(wanted)}"
        )
    body = body_tensors(model)
    if lost := [key for key in missing if key in body]:
        raise ManyheadsError(
            f"{name} is damaged: it lacks {len(lost)} tensors, such as {lost[0]}; download it again"
        )


def _unused_tensor_notes(model: Any, name: str, stored: dict[str, Tensor], unexpected: set[str]) -> list[str]:
    # A class lists tensors that it drops without even a report, such as the layers that predict further tokens.
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    dropped = {key for key in stored if any(re.search(pattern, key) for pattern in patterns)}
    unused = sorted(
        key for key in {*unexpected, *dropped} - model.state_dict().keys() if not _OLD_BUFFERS.search(key)
    )
    if not unused:
        return []
    named = ", ".join(unused[:4]) + (f" and {len(unused) - 4} more" if len(unused) > 4 else "")
    return [
        f"{name} holds tensors that {type(model).__name__} does not use: {named}. They were not loaded, so an "
        "edited checkpoint will lack them."
    ]


def _commonest_dtype(tensors: dict[str, Tensor]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not _OLD_BUFFERS.search(name):
            sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def _model_class(config: Any, load_options: LoadOptions) -> Any:
    architecture = (config.architectures or [""])[0]
    if load_options.trust_remote_code and not is_bundled(config):
        for auto_name, path in getattr(config, "auto_map", {}).items():
            if auto_name in AUTO_CLASSES and path.endswith(f".{architecture}"):
                return getattr(transformers, auto_name)
    stock = getattr(transformers, architecture.removeprefix(bundled.PREFIX), None) if architecture else None
    if not (isinstance(stock, type) and issubclass(stock, transformers.PreTrainedModel)):
        # Old checkpoints name classes that are gone. The likeliest head is tried; its weights show if it fits.
        likeliest = ("AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")
        names = [AUTO_CLASSES[auto_name][1].get(family_name(config.model_type)) for auto_name in likeliest]
        stock = getattr(transformers, next(filter(None, names), "AutoModel"))
    return bundled.reshaped_class(stock) if is_bundled(config) else stock
