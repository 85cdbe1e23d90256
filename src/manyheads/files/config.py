"""A model's `config.json`, from a file, a folder or the Hub. No weights are fetched."""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.hub import is_hub_name
from manyheads.files.source import Source
from manyheads.files.text.decoding import decode, file_name, open_bytes
from manyheads.files.text.typed import strict_json, unfenced

CONFIG_NAME = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
SIZE_LIMIT = 16 * 1024**2
DEPTH_LIMIT = 64


def read_config(
    source: str | os.PathLike[str], revision: str | None = None, *, encoding: str | None = None
) -> dict[str, Any]:
    """`source` is a file, a folder, `owner/name` or `owner/name/subfolder`. A revision is for the Hub alone.

    A PEFT adapter has no config.json. Its adapter_config.json is read instead, which `is_adapter` tells apart.
    """
    name = os.fspath(source)
    if not name.strip() or "\0" in name:
        raise ManyheadsError(f"{name!r} is not a model; give a Hub name, a folder or a {CONFIG_NAME}")
    files = Source(name, revision)
    if is_hub_name(source):
        try:
            path: Path | None = files.require(CONFIG_NAME)
        except ManyheadsError:
            if (path := files.fetch(_ADAPTER_CONFIG)) is None:
                raise
    elif revision is not None and os.path.lexists(files.location):
        raise ManyheadsError(
            f"--revision is for a model on the Hub, and {name} is a local path; leave it out"
        )
    else:
        path = (
            files.fetch(CONFIG_NAME) or files.fetch(_ADAPTER_CONFIG)
            if files.is_folder
            else Path(files.location)
        )
    if path is None:
        gguf = next(Path(files.location).glob("*.gguf"), None)
        remedy = f"calc reads the file {gguf}; other commands need" if gguf else "give"
        raise ManyheadsError(f"{name} holds no {CONFIG_NAME}; {remedy} a transformers model's folder")
    return _read_json(path, encoding)


def is_adapter(config: Mapping[str, Any]) -> bool:
    return "base_model_name_or_path" in config and "model_type" not in config


def _read_json(path: Path, encoding: str | None) -> dict[str, Any]:
    name = file_name(path)
    too_deep = f"{name} is nested more than {DEPTH_LIMIT} deep, the limit; check that it is the right file"
    content = io.StringIO()
    with open_bytes(path) as stream:
        for piece in unfenced(decode(stream, name, encoding)):
            content.write(piece)
            if content.tell() > SIZE_LIMIT:
                raise ManyheadsError(
                    f"{name} is over the limit of {SIZE_LIMIT >> 20} MiB; is it the right file?"
                )
    text = strict_json(content.getvalue())
    try:
        # Like transformers, this takes the bare Infinity and NaN that strict JSON forbids.
        config = json.loads(text)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].partition("\n")[0]
        raise ManyheadsError(
            f"{name} is not JSON at line {error.lineno}, column {error.colno} ({error.msg}, at {found!r}); "
            f"mend it, or give the model's {CONFIG_NAME}"
        ) from None
    except RecursionError:
        raise ManyheadsError(too_deep) from None
    except ValueError:
        raise ManyheadsError(f"{name} holds a number with thousands of digits; mend it") from None
    if _depth(config) > DEPTH_LIMIT:
        raise ManyheadsError(too_deep)
    if not isinstance(config, dict):
        raise ManyheadsError(f"{name} does not hold a JSON object; give the model's {CONFIG_NAME}")
    return config


def _depth(config: object) -> int:
    depth = 0
    level = [config]
    while any(isinstance(item, dict | list) for item in level):
        depth += 1
        values = [value for item in level if isinstance(item, dict) for value in item.values()]
        level = values + [value for item in level if isinstance(item, list) for value in item]
    return depth
