"""A model's `config.json`, from a file, a folder or the Hub. No weights are fetched."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import STANDARD_INPUT, decode, file_name, read_bytes

CONFIG_NAME = "config.json"
SIZE_LIMIT = 16 * 1024**2
DEPTH_LIMIT = 64


def read_config(source: str | os.PathLike[str]) -> dict[str, Any]:
    path = _locate(source)
    name = file_name(path)
    too_deep = f"{name} is nested more than {DEPTH_LIMIT} deep, the limit; check that it is the right file"
    text = "".join(decode(_within_limit(read_bytes(path), name), name))
    try:
        # Like transformers, this takes the bare Infinity and NaN that strict JSON forbids.
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ManyheadsError(
            f"{name} is not JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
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


def _locate(source: str | os.PathLike[str]) -> Path:
    name = os.fspath(source)
    if not name.strip() or "\0" in name:
        raise ManyheadsError(f"{name!r} is not a model; give a Hub name, a folder or a {CONFIG_NAME}")
    # os.path, since pathlib raises on an unknown ~user and on a name that is too long.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if not os.path.lexists(path / CONFIG_NAME):
            raise ManyheadsError(
                f"{path} holds no {CONFIG_NAME}; give a model's folder (for an adapter, its base model's)"
            )
        return path / CONFIG_NAME
    written_as_path = name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1
    if not isinstance(source, str) or written_as_path or path == STANDARD_INPUT or os.path.lexists(path):
        return path
    return _download(name)


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, CONFIG_NAME))
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on the Hub and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a local path nor a model on the Hub; check the name, or run `hf auth login`"
    except errors.RemoteEntryNotFoundError:
        problem = f"has no {CONFIG_NAME} on the Hub; name a transformers checkpoint"
    except (errors.HfHubHTTPError, OSError):
        problem = (
            f"is not a local path, and its {CONFIG_NAME} could not be fetched from the Hub; "
            "check the name and the connection"
        )
    raise ManyheadsError(f"{name} {problem}")


def _depth(config: object) -> int:
    depth = 0
    level = [config]
    while any(isinstance(item, dict | list) for item in level):
        depth += 1
        values = [value for item in level if isinstance(item, dict) for value in item.values()]
        level = values + [value for item in level if isinstance(item, list) for value in item]
    return depth
