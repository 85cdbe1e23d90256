"""Load a checkpoint and its tokenizer, and turn every way in which that fails into one clear error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging

from manyheads.errors import ManyheadsError
from manyheads.files.config import read_config
from manyheads.models.bundled import modeling_manyheads as bundled
from manyheads.models.families import BUNDLED_PREFIX, FAMILIES, family_name
from manyheads.models.kinds import AUTO_CLASSES
from manyheads.record import read_record
from manyheads.runtime.devices import choose_device, choose_dtype, free_memory_by_device, should_spread
from manyheads.runtime.memory import require_memory


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model that is given by name."""

    device: str = "auto"
    dtype: str | torch.dtype = "auto"
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Loaded:
    model: Any
    stored_dtype: torch.dtype
    untrained: str | None


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' advice, and its progress bars unless a person is watching."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _explained(what: str, name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except ManyheadsError:
        raise
    # A damaged folder surfaces as nearly any exception, from any of several libraries.
    except Exception as error:
        reason = str(error).strip().split("\n")[0] or type(error).__name__
        raise ManyheadsError(
            f"cannot load the {what} of {name}: {reason} Check that its files are complete, or download it again"
        ) from error


def load_config(name: str, load_options: LoadOptions) -> Any:
    if Path(name).is_file():
        raise ManyheadsError(f"{name} is a file; a model is a folder with config.json in it, or a Hub name")
    fields = read_config(name)
    model_type = str(fields.get("model_type"))
    with _explained("config", name):
        if model_type.startswith(BUNDLED_PREFIX) and family_name(model_type) in FAMILIES:
            # Our own copy of the bundled file serves, so the folder's code never runs.
            stock = transformers.CONFIG_MAPPING[family_name(model_type)]
            config = bundled.reshaped_class(stock).from_pretrained(name)
            config.name_or_path = name
        elif model_type not in transformers.CONFIG_MAPPING and not load_options.trust_remote_code:
            remedy = (
                "pass --trust-remote-code if you trust its code" if "auto_map" in fields else "upgrade it"
            )
            raise ManyheadsError(
                f"{name} has the model_type {model_type!r}, which transformers lacks; {remedy}"
            )
        else:
            config = transformers.AutoConfig.from_pretrained(
                name, trust_remote_code=load_options.trust_remote_code
            )
    record = read_record(config)
    if record and family_name(model_type) in FAMILIES:
        # The first release's records hold no traits.
        record.setdefault("traits", asdict(FAMILIES[family_name(model_type)].traits))
    return config


def load_model(name: str, load_options: LoadOptions, *, check_memory: bool = True) -> Loaded:
    name = os.path.expanduser(name)  # noqa: PTH111 - pathlib would also rewrite a Hub name on Windows
    device = choose_device(load_options.device)
    config = load_config(name, load_options)
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else None
    dtype = choose_dtype(load_options.dtype, device, stored)
    model_class = _model_class(config, load_options)
    with _explained("weights", name):
        placement = _placement(model_class, config, dtype, device, load_options) if check_memory else {}
        model, report = model_class.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            **placement,
            trust_remote_code=load_options.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the error below can name the tensor
        )
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise ManyheadsError(
            f"{name} is damaged: {key} has the shape {tuple(found)}, and its config.json asks for {tuple(wanted)}"
        )
    missing = sorted(report["missing_keys"])
    body = body_tensors(model)
    lost = [key for key in missing if key in body]
    if lost:
        raise ManyheadsError(
            f"{name} is damaged: it lacks {len(lost)} tensors, such as {lost[0]}; download it again"
        )
    untrained = f"the checkpoint lacks {missing[0]}, so its task head is untrained" if missing else None
    return Loaded(model, stored or torch.float32, untrained)


def load_tokenizer(name: str, config: Any, load_options: LoadOptions) -> Any:
    if config.model_type.startswith(BUNDLED_PREFIX):
        config = transformers.CONFIG_MAPPING[family_name(config.model_type)]()
    with _explained("tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=load_options.trust_remote_code
        )
    # Given no tokenizer files, transformers builds an empty tokenizer without complaint.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ManyheadsError(f"{name} has no tokenizer files; add them with tokenizer.save_pretrained")
    return tokenizer


def body_tensors(model: Any) -> set[str]:
    """The names of the tensors below the task head. A pooler counts as part of the head."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    return {
        key
        for key in model.state_dict()
        if key.startswith(prefix) and "pooler" not in key and "lm_head" not in key
    }


def _model_class(config: Any, load_options: LoadOptions) -> Any:
    architecture = (config.architectures or [""])[0]
    if load_options.trust_remote_code and not config.model_type.startswith(BUNDLED_PREFIX):
        for auto_name, path in getattr(config, "auto_map", {}).items():
            if auto_name in AUTO_CLASSES and path.endswith(f".{architecture}"):
                return getattr(transformers, auto_name)
    stock = getattr(transformers, architecture.removeprefix(bundled.PREFIX), None) if architecture else None
    if not (isinstance(stock, type) and issubclass(stock, transformers.PreTrainedModel)):
        # Old checkpoints name classes that are gone. The likeliest head is tried; its weights show if it fits.
        likeliest = ("AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")
        names = [AUTO_CLASSES[auto_name][1].get(family_name(config.model_type)) for auto_name in likeliest]
        stock = getattr(transformers, next(filter(None, names), "AutoModel"))
    return bundled.reshaped_class(stock) if config.model_type.startswith(BUNDLED_PREFIX) else stock


def _placement(
    model_class: Any, config: Any, dtype: torch.dtype, device: torch.device, load_options: LoadOptions
) -> dict[str, Any]:
    """The arguments that put the model on `device`, or with "auto" on all accelerators if it would crowd one."""
    whole = {} if device.type == "cpu" else {"device_map": device}
    if not issubclass(model_class, transformers.PreTrainedModel) or "quantization_config" in config:
        return whole
    with torch.device("meta"):
        parameters = model_class(type(config).from_dict(config.to_dict())).num_parameters()
    size = parameters * dtype.itemsize
    free = free_memory_by_device(device) if load_options.device == "auto" else {}
    if should_spread(size, list(free.values())):
        return {"device_map": "balanced", "max_memory": free}
    remedy = "--dtype bf16 halves that" if dtype.itemsize > 2 else "use a larger machine"
    require_memory(size, device, f"loading {parameters:,} parameters", remedy)
    return whole
