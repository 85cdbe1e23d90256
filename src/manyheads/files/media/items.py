"""Finding the images or recordings in the user's data, each with its text and its label."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import list_names
from manyheads.files.text.records import read_records, visible_files
from manyheads.files.writing.outputs import own_kind

SUFFIXES = {
    "images": ".jpg .jpeg .jfif .png .webp .heic .heif .avif .bmp .gif .tif .tiff",
    "sound": ".wav .flac .mp3 .m4a .aac .ogg .opus .webm .aiff .aif .caf",
}


@dataclass(frozen=True)
class MediaItem:
    content: Any  # a path, a PIL image, an array, or a dict with `array` and `sampling_rate`
    name: str
    text: str | Path | None = None  # a caption or a transcript, or the file that holds it
    label: str | None = None  # the name of its subfolder

    def read_text(self, encoding: str | None) -> str | None:
        if not isinstance(self.text, Path):
            return self.text
        return " ".join("".join(record.text for record in read_records(self.text, encoding=encoding)).split())


def holds_media(path: Path) -> bool:
    files = path.rglob("*") if os.path.isdir(path) else [path]  # noqa: PTH112 - pathlib raises on odd names
    return any(file.suffix.lower() in suffixes.split() for file in files for suffixes in SUFFIXES.values())


def find_media(data: Any, medium: str, notes: list[str]) -> list[MediaItem]:
    """`data` is a file, a folder, or a list of these or of things in memory. `medium` is a key of `SUFFIXES`."""
    if isinstance(data, os.PathLike):
        data = [data]
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable) or hasattr(data, "shape"):
        raise ManyheadsError(f"data cannot be a {type(data).__name__}; pass a Path, or a list of {medium}")
    items: list[MediaItem] = []
    for index, entry in enumerate(data):
        if isinstance(entry, os.PathLike):
            items += _files(Path(entry), medium, notes)
        else:
            items.append(_in_memory(entry, f"data[{index}]", medium))
    if not items:
        raise ManyheadsError(f"the data is empty; give {medium}")
    return items


def _in_memory(entry: Any, name: str, medium: str) -> MediaItem:
    if isinstance(entry, str):
        raise ManyheadsError(
            f"{name} is a string, and this model reads {medium}; for a file, pass Path(name)"
        )
    if not isinstance(entry, Mapping) or "array" in entry:
        return MediaItem(entry, name)
    key = "image" if medium == "images" else "audio"
    if key not in entry:
        raise ManyheadsError(f"{name} has no {key!r}; its keys are {list_names(list(map(str, entry)))}")
    label = entry.get("label")
    return MediaItem(entry[key], name, entry.get("text"), None if label is None else str(label))


def _files(path: Path, medium: str, notes: list[str]) -> Sequence[MediaItem]:
    visible = visible_files(path)
    files = [file for file in visible if file.suffix.lower() in SUFFIXES[medium].split()]
    # An earlier run's plot is not one of the folder's photos.
    files = [file for file in files if file == path or file.suffix != ".png" or not own_kind(file, 100)]
    if not files:
        raise ManyheadsError(f"this model reads {medium}, and {path} holds none; give {SUFFIXES[medium]}")
    items = []
    for file in files:
        text = file.with_suffix(".txt")
        label = _legible(file.parent.name) if path not in (file, file.parent) else None
        items.append(MediaItem(file, _legible(file), text if text.is_file() else None, label))
    used = {*files, *(item.text for item in items)}
    if unread := [str(file.relative_to(path)) for file in visible if file not in used]:
        add_note(notes, f"Files in {path} that were not read: {list_names(unread)}.")
    return items


def _legible(name: str | Path) -> str:
    """A name that is not UTF-8 could be neither tokenized nor printed."""
    return os.fsencode(name).decode(errors="replace")
