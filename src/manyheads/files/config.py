"""A model's `config.json`, from a file, a folder or the Hub. No weights are fetched."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.hub import hub_error, hub_location, is_hub_name
from manyheads.files.text.decoding import decode, file_name, read_bytes

CONFIG_NAME = "config.json"
SIZE_LIMIT = 16 * 1024**2
DEPTH_LIMIT = 64


def read_config(
    source: str | os.PathLike[str], revision: str | None = None, *, encoding: str | None = None
) -> dict[str, Any]:
    """`source` is a file, a folder, `owner/name` or `owner/name/subfolder`. A revision is for the Hub alone."""
    return _read_json(_locate(source, CONFIG_NAME, revision), encoding)


def read_adapter_config(source: str | os.PathLike[str], revision: str | None = None) -> dict[str, Any] | None:
    """A PEFT adapter's config, if the folder or repository has that and no model's config."""
    try:
        _locate(source, CONFIG_NAME, revision)
    except FileAbsentError:
        with suppress(FileAbsentError):
            return _read_json(_locate(source, "adapter_config.json", revision), None)
    return None


class FileAbsentError(ManyheadsError):
    """The folder or repository exists, and lacks the file."""


def _read_json(path: Path, encoding: str | None) -> dict[str, Any]:
    name = file_name(path)
    too_deep = f"{name} is nested more than {DEPTH_LIMIT} deep, the limit; check that it is the right file"
    text = "".join(decode(_within_limit(read_bytes(path), name), name, encoding))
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


def _within_limit(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > SIZE_LIMIT:
            raise ManyheadsError(
                f"{name} is larger than the limit of {SIZE_LIMIT >> 20} MiB; check that it is the right file"
            )
        yield chunk


def _locate(source: str | os.PathLike[str], file: str, revision: str | None) -> Path:
    name = os.fspath(source)
    if not name.strip() or "\0" in name:
        raise ManyheadsError(f"{name!r} is not a model; give a Hub name, a folder or a {CONFIG_NAME}")
    if is_hub_name(source):
        return _download(name, file, revision)
    # os.path, since pathlib raises on an unknown ~user and on a name that is too long.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if revision is not None and os.path.lexists(path):
        raise ManyheadsError(
            f"--revision is for a model on the Hub, and {name} is a local path; leave it out"
        )
    if not os.path.isdir(path):  # noqa: PTH112
        return path
    if not os.path.lexists(path / file):
        gguf = next(path.glob("*.gguf"), None)
        remedy = f"calc reads the file {gguf}; other commands need" if gguf else "give"
        raise FileAbsentError(f"{path} holds no {file}; {remedy} a transformers model's folder")
    return path / file


def _download(name: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, subfolder = hub_location(name)
    try:
        return Path(hf_hub_download(repository, file, subfolder=subfolder or None, revision=revision))
    except errors.RemoteEntryNotFoundError as error:
        raise FileAbsentError(str(hub_error(error, name, revision))) from error
    except Exception as error:  # The Hub's HTTP library has errors of its own.
        # Without the Hub, the cache may still remember that there is no such file.
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if unreachable and try_to_load_from_cache(
            repository, f"{subfolder}/{file}".lstrip("/"), revision=revision
        ):
            raise FileAbsentError(f"{name} has no {file}; name a transformers checkpoint") from error
        raise hub_error(error, name, revision) or ManyheadsError(
            f"cannot fetch the {file} of {name} ({error}); check the name, and that HF_HOME can be written"
        ) from error


def _depth(config: object) -> int:
    depth = 0
    level = [config]
    while any(isinstance(item, dict | list) for item in level):
        depth += 1
        values = [value for item in level if isinstance(item, dict) for value in item.values()]
        level = values + [value for item in level if isinstance(item, list) for value in item]
    return depth
