"""How much room a model's weights take, without reading any. torch is imported only where no file says."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from manyheads.calculator.weights import Shapes, Weights, weight_bytes
from manyheads.errors import ManyheadsError
from manyheads.files.gguf_header import read_gguf_tensors
from manyheads.files.source import Source

_NUMBER_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def count_gguf(path: str, kind: str | None) -> Weights:
    """As they are stored, or as `kind`. Of a split model, `path` is the first file."""
    split = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path)
    parts = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))] if split else [path]
    if absent := [part for part in parts if not Path(part).expanduser().is_file()]:
        raise ManyheadsError(f"the weights of a split model lie in all its files, and {absent[0]} is missing")
    tensors = [tensor for part in parts for tensor in read_gguf_tensors(part)]
    if not tensors:
        raise ManyheadsError(
            f"{path} lists no tensors, so its weights cannot be counted; give the whole file"
        )
    size = (
        weight_bytes({name: shape for name, shape, _ in tensors}, kind)
        if kind
        else sum(n for *_, n in tensors)
    )
    return Weights(size, kind or "gguf", kind is not None, "the file's list of tensors")


def count_checkpoint(config: Mapping[str, Any], source: Source | None, kind: str | None) -> Weights:
    """As `kind`. Without it, a quantised checkpoint's are counted as they are, and any other's in 16 bits."""
    quantisation = config.get("quantization_config")
    if quantisation and kind is None:
        if size := _indexed_bytes(source) or _single_file_bytes(source):
            return Weights(size, "quantised", False, "the checkpoint's files")
        size = weight_bytes(_parameter_shapes(config), _published_type(quantisation))
        return Weights(size, "quantised", False, "the config")

    kind = kind or "bf16"
    stored = _NUMBER_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")))
    scale = 2 / stored if stored and kind == "bf16" and not quantisation else 0
    if scale and (size := _indexed_bytes(source, tied=bool(config.get("tie_word_embeddings")))):
        return Weights(round(size * scale), kind, False, "the checkpoint's index")
    try:
        shapes = _parameter_shapes(config)
    except ManyheadsError:
        if scale and (size := _single_file_bytes(source)):
            return Weights(round(size * scale), kind, False, "the checkpoint's file")
        raise
    return Weights(weight_bytes(shapes, kind), kind, kind != "bf16" or bool(quantisation), "the config")


def _indexed_bytes(source: Source | None, *, tied: bool = False) -> int | None:
    """The size of all shards. None where it counts tied embeddings twice, as some published ones do."""
    index = source.settings("model.safetensors.index.json") if source else {}
    size = index.get("metadata", {}).get("total_size") if isinstance(index, dict) else None
    if not isinstance(size, int | float) or (tied and "lm_head.weight" in index.get("weight_map", ())):
        return None
    return int(size)


def _single_file_bytes(source: Source | None) -> int | None:
    path = source.fetch("model.safetensors") if source and source.is_folder else None
    if source is None or path is None:
        return None
    with source.reading("weights"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, os.fstat(file.fileno()).st_size)))
        return max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")


def _published_type(quantisation: Any) -> str:
    settings = quantisation if isinstance(quantisation, Mapping) else {}
    method = settings.get("quant_method")
    if method in ("fp8", "mxfp4"):
        return str(method)
    if method in ("awq", "gptq") and (settings.get("bits"), settings.get("group_size")) == (4, 128):
        return "int4"
    raise ManyheadsError(
        f"the config's quantization_config ({method}) does not tell how large the weights are; give the "
        "checkpoint's folder, or --weights"
    )


def _parameter_shapes(config: Mapping[str, Any]) -> Shapes:
    """Those of the model that transformers builds from this config, on the device that holds no numbers."""
    import transformers

    from manyheads.compute.isolation import isolated
    from manyheads.loading.config import choose_class, load_config
    from manyheads.loading.placement import empty_model
    from manyheads.models.families import family_name

    fields = {name: value for name, value in config.items() if name != "quantization_config"}
    remedy = "give the checkpoint's folder without --weights, or a GGUF file"
    if family_name(str(fields.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise ManyheadsError(
            f"the weights cannot be counted from the config, since transformers lacks its model_type "
            f"{fields.get('model_type')!r}; {remedy}"
        )
    with TemporaryDirectory() as folder, isolated():
        try:
            Path(folder, "config.json").write_text(json.dumps(fields, default=str))
            loaded = load_config(Source(folder), fields, trust_remote_code=False)
            model = empty_model(choose_class(loaded, trust_remote_code=False), loaded)
        except Exception as error:  # Each family checks its config in its own way.
            reason = " ".join(str(error.__cause__ or error).split())
            raise ManyheadsError(
                f"transformers builds no model from this config ({reason}); {remedy}"
            ) from error
    # Only a config inside another leaves out what equals its family's default. This one was cut down.
    if lacking := {"vocab_size", "intermediate_size"} & loaded.to_dict().keys() - fields.keys():
        raise ManyheadsError(
            f"the config lacks {min(lacking)}, so the weights cannot be counted; give the whole one"
        )
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
