"""The reader of users' images and sound. Nothing is decoded until it is asked for."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.extras import import_extra
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import list_names
from manyheads.files.text.decoding import reporting_read_errors
from manyheads.files.text.records import read_records, visible_files

SUFFIXES = {
    "images": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "sound": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff"),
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
    return any(file.suffix.lower() in suffixes for file in files for suffixes in SUFFIXES.values())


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


def read_image(item: MediaItem) -> Any:
    """A PIL image in RGB, as a viewer shows it: upright, and on white where it is transparent."""
    pillow = import_extra("PIL.Image", "images", "media")
    operations = import_extra("PIL.ImageOps", "images", "media")
    try:
        if isinstance(item.content, Path):
            with pillow.open(item.content) as opened:
                image = operations.exif_transpose(opened)
        elif isinstance(item.content, pillow.Image):
            image = operations.exif_transpose(item.content)
        else:
            image = pillow.fromarray(item.content)
    except (OSError, TypeError, ValueError, AttributeError, pillow.DecompressionBombError) as error:
        raise ManyheadsError(f"{item.name} cannot be read as an image ({error}); leave it out") from error
    if image.mode == "F":
        raise ManyheadsError(
            f"{item.name} holds fractions, whose range is unknown; give 8 or 16 bits a pixel"
        )
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / 256)  # converting would clip 16 bits
    image = image.convert("RGBA")
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image).convert("RGB")


def sound_seconds(item: MediaItem, rate: int) -> float:
    """`rate` is taken for an array that states none."""
    if not isinstance(item.content, Path):
        samples, own_rate = _array_and_rate(item, rate)
        return len(samples) / own_rate
    with _opened_sound(item) as sound:
        return sound.frames / sound.samplerate


def read_sound(item: MediaItem, start: float, seconds: float, rate: int) -> Any:
    """One stretch of it, as a single channel at `rate` samples a second."""
    import numpy as np  # the command line checks its flags before it imports anything slow

    if isinstance(item.content, Path):
        with _opened_sound(item) as sound:
            own_rate = sound.samplerate
            sound.seek(round(start * own_rate))
            samples = sound.read(round(seconds * own_rate), always_2d=True).mean(1)
    else:
        whole, own_rate = _array_and_rate(item, rate)
        samples = whole[round(start * own_rate) : round((start + seconds) * own_rate)]
    if own_rate != rate:
        # Cutting the spectrum also removes the tones that the new rate could not hold.
        length = round(len(samples) * rate / own_rate)
        samples = np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)
    return samples.astype(np.float32)


def _opened_sound(item: MediaItem) -> Any:
    soundfile = import_extra("soundfile", "sound", "media")
    try:
        return soundfile.SoundFile(item.content)
    except soundfile.LibsndfileError as error:
        raise ManyheadsError(
            f"{item.name} cannot be read as sound ({error.error_string}); leave it out"
        ) from error


def _array_and_rate(item: MediaItem, rate: int) -> tuple[Any, int]:
    import numpy as np

    content = item.content if isinstance(item.content, Mapping) else {"array": item.content}
    samples = np.asarray(content["array"])
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise ManyheadsError(f"{item.name} is not sound; give one channel of fractions from -1 to 1")
    return samples, content.get("sampling_rate", rate)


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
    with reporting_read_errors(str(path)):
        path.stat()
        visible = visible_files(path) if path.is_dir() else [path]
    files = [file for file in visible if file.suffix.lower() in SUFFIXES[medium]]
    if not files:
        raise ManyheadsError(
            f"this model reads {medium}, and {path} holds none; give files that end in {', '.join(SUFFIXES[medium])}"
        )
    items = []
    for file in files:
        item = MediaItem(file, str(file))
        if file.with_suffix(".txt").is_file():
            item = replace(item, text=file.with_suffix(".txt"))
        if file != path and file.parent != path:
            item = replace(item, label=file.parent.name)
        items.append(item)
    used = {*files, *(item.text for item in items)}
    if unread := [str(file.relative_to(path)) for file in visible if file not in used]:
        add_note(notes, f"Files in {path} that were not read: {list_names(unread)}.")
    return items
