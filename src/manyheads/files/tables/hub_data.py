"""Data sets of the `datasets` library: in memory, saved to a folder, or on the Hub."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.extras import import_extra
from manyheads.files.hub import hub_error
from manyheads.files.tables.rows import Row, list_names, with_class_names

_PREFIX = "hf:"
_SPELLING = "hf:owner/name[:config][:split]"


def is_dataset(data: object) -> bool:
    library = sys.modules.get("datasets")  # Whoever holds one has imported it.
    kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return any(isinstance(data, getattr(library, kind, ())) for kind in kinds)


def names_dataset(path: Path) -> bool:
    if path.as_posix().startswith(_PREFIX):
        return not path.exists()
    # os.path, since pathlib raises on a name that is too long.
    return os.path.isdir(path) and any([*path.glob("dataset_dict.json"), *path.glob("data-00000-of-*.arrow")])  # noqa: PTH112


def read_named_dataset(path: Path) -> Iterator[Row]:
    name = path.as_posix()
    library = import_extra("datasets", name)
    try:
        data = library.load_from_disk(path) if path.exists() else _stream(library, name)
        yield from read_dataset(data, name)
    except (ManyheadsError, MemoryError):
        raise
    except Exception as error:  # The library passes on its HTTP client's and its parsers' own errors.
        raise hub_error(error, name) or ManyheadsError(
            f"cannot read the data set {name} ({error}); check the connection and the name, {_SPELLING}"
        ) from error


def read_dataset(data: Any, name: str) -> Iterator[Row]:
    """The rows of a data set or, given several splits, of `train`."""
    if isinstance(data, dict):
        if "train" not in data and len(data) != 1:
            raise ManyheadsError(f"{name} has no train split; choose one of {list_names(map(str, data))}")
        data = data["train"] if "train" in data else next(iter(data.values()))
    features = data.features.to_dict() if data.features else {}
    media = [name for name in features if type(data.features[name]).__name__ in ("Image", "Audio", "Video")]
    data = data.with_format(None)
    for number, cells in enumerate(data.remove_columns(media) if media else data, start=1):
        # Images and sound are not decoded, but their columns stay, so that they are named as unused.
        yield Row(f"{name} row {number}", with_class_names(cells, features) | dict.fromkeys(media, b""))


def _stream(library: Any, name: str) -> Any:
    repository, *parts = name.removeprefix(_PREFIX).split(":")
    if not repository or repository.startswith("/") or len(parts) > 2:
        raise ManyheadsError(f"{name} does not name a Hub data set; write {_SPELLING}")
    if len(parts) == 1 and parts[0] not in library.get_dataset_config_names(repository):
        parts.insert(0, "")
    config, split = [*parts, "", ""][:2]
    return library.load_dataset(repository, config or None, split=split or None, streaming=True)
