"""A recording as one channel at the model's rate. FFmpeg decodes it, a frame at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from manyheads.errors import ManyheadsError
from manyheads.files.extras import import_extra
from manyheads.files.media.items import MediaItem

# These need not state their length, and FFmpeg then guesses it from the size of their first frames.
_LENGTH_GUESSED = ("mp3", "aac")


def sound_seconds(item: MediaItem, rate: int) -> float:
    """`rate` is taken for an array that states none."""
    if not isinstance(item.content, Path):
        samples, own_rate = _array_and_rate(item, rate)
        return len(samples) / own_rate
    with _opened(item) as stream:
        if stream.duration and stream.container.format.name not in _LENGTH_GUESSED:
            return float(stream.duration * stream.time_base)
        return sum(frame.samples / frame.sample_rate for frame in _frames(stream))


def read_sound(item: MediaItem, start: float, seconds: float, rate: int) -> Any:
    """One stretch of it, at `rate` samples a second."""
    if isinstance(item.content, Path):
        samples, own_rate = _decode(item, start, seconds)
    else:
        whole, own_rate = _array_and_rate(item, rate)
        samples = whole[round(start * own_rate) : round((start + seconds) * own_rate)]
    if own_rate != rate:
        # Cutting the spectrum also removes the tones that the new rate could not hold.
        length = round(len(samples) * rate / own_rate)
        samples = np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)
    return samples.astype(np.float32)


def _decode(item: MediaItem, start: float, seconds: float) -> tuple[Any, int]:
    with _opened(item) as stream:
        rate = stream.rate
        to_floats = import_extra("av", "sound", "media").AudioResampler("dblp", rate=rate)
        start += float((stream.start_time or 0) * stream.time_base)
        if start > 1:  # A second early, since a frame may depend on those before it.
            stream.container.seek(int((start - 1) / stream.time_base), stream=stream)
        parts: list[Any] = []
        skipped = 0
        for frame in _frames(stream):
            if not parts:
                skipped = max(0, round((start - frame.time) * rate))
            if frame.time > start + seconds:
                break
            parts += [part.to_ndarray().mean(0) for part in to_floats.resample(frame)]
        samples = np.concatenate([[], *parts])[skipped : skipped + round(seconds * rate)]
        if not len(samples):
            raise ValueError("it ends before the length that it states")
        return samples, rate


def _frames(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        with suppress(ValueError):  # As in a player, what is not sound is passed over, such as a tag midway.
            yield from packet.decode()


@contextmanager
def _opened(item: MediaItem) -> Iterator[Any]:
    av = import_extra("av", "sound", "media")
    try:
        # An absolute path, or FFmpeg would take what stands before a colon for a protocol.
        with av.open(str(item.content.absolute()), metadata_errors="ignore") as container:
            if not container.streams.audio or not container.streams.audio[0].rate:
                raise ValueError("it holds none")
            yield container.streams.audio[0]
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ManyheadsError(f"{item.name} cannot be read as sound ({cause}); leave it out") from error


def _array_and_rate(item: MediaItem, rate: int) -> tuple[Any, int]:
    content = item.content if isinstance(item.content, Mapping) else {"array": item.content}
    samples = np.asarray(content["array"])
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise ManyheadsError(f"{item.name} is not sound; give one channel of fractions from -1 to 1")
    return samples, content.get("sampling_rate", rate)
