"""Data sets of the `datasets` library: in memory, saved to a folder, or on the Hub."""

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
    return (path / "dataset_dict.json").is_file() or any(path.glob("data-00000-of-*.arrow"))


def read_named_dataset(path: Path) -> Iterator[Row]:
    name = path.as_posix()
    library = import_extra("datasets", name)
    try:
        yield from read_dataset(
            library.load_from_disk(path) if path.exists() else _stream(library, name), name
        )
    except (ManyheadsError, MemoryError):
        raise
    except Exception as error:  # The library passes on its HTTP client's and its parsers' own errors.
        raise hub_error(error, name) or ManyheadsError(
            f"cannot read the data set {name} ({error}); check the connection and the name, {_SPELLING}"
        ) from error


def read_dataset(data: Any, name: str = "the data set") -> Iterator[Row]:
    """The rows of a data set or, given several splits, of `train`."""
    if isinstance(data, dict):
        if "train" not in data and len(data) != 1:
            raise ManyheadsError(f"{name} has no train split; choose one of {list_names(map(str, data))}")
        data = data["train"] if "train" in data else next(iter(data.values()))
    features = data.features or {}
    kinds = {column: type(feature).__name__ for column, feature in features.items()}
    media = [column for column, kind in kinds.items() if kind in ("Image", "Audio", "Video")]
    classes = {column: features[column].names for column, kind in kinds.items() if kind == "ClassLabel"}
    data = data.with_format(None)
    for number, cells in enumerate(data.remove_columns(media) if media else data, start=1):
        # Images and sound are not decoded, but their columns stay, so that they are named as unused.
        yield Row(f"{name} row {number}", with_class_names(cells, classes) | dict.fromkeys(media, b""))


def _stream(library: Any, name: str) -> Any:
    repository, *parts = name.removeprefix(_PREFIX).split(":")
    if not repository or repository.startswith("/") or len(parts) > 2:
        raise ManyheadsError(f"{name} does not name a Hub data set; write {_SPELLING}")
    if len(parts) == 1 and parts[0] not in library.get_dataset_config_names(repository):
        parts.insert(0, "")
    config, split = [*parts, "", ""][:2]
    return library.load_dataset(repository, config or None, split=split or None, streaming=True)
