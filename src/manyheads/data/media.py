"""The user's images or sound, as examples for a model."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, TypeVar

from manyheads.data.labels import find_label
from manyheads.data.prose import built_in_prose
from manyheads.data.sampling import spread_evenly
from manyheads.errors import ManyheadsError
from manyheads.files.media.images import read_image
from manyheads.files.media.items import MediaItem, find_media
from manyheads.files.media.sound import read_sound, sound_seconds
from manyheads.files.notes import add_note
from manyheads.models.batch import Example
from manyheads.models.kinds import Kind
from manyheads.models.media import COLUMNS_A_FRAME, Medium, image_example
from manyheads.models.model import HookedModel
from manyheads.models.speech import transcribe
from manyheads.progress import track

Item = TypeVar("Item")

# What one example counts for, in a verb's default number of tokens.
_TOKENS_AN_EXAMPLE = {Medium.IMAGES: 128, Medium.SOUND: 256}
_MOST_BY_DEFAULT = {Medium.IMAGES: 256, Medium.SOUND: 32}
_SHORTEST_SOUND = 0.1  # seconds
_SMALLEST_CROP = 0.1  # of the area


def read_media(
    hooked: HookedModel,
    data: Any,
    encoding: str | None,
    notes: list[str],
    *,
    positions: int | None,
    tokens: int,
    held_out: int,
) -> tuple[list[Example], list[Example]]:
    """The examples, and those that are set aside. `positions` is the user's `--tokens`: patches, or frames of sound.

    An edit sets some aside, and it fills both parts up with crops where the images are too few.
    """
    medium = hooked.medium
    if data is None:
        raise ManyheadsError(
            f"{hooked.name} reads {medium}, and none are built in; give a folder of {medium} with --data"
        )
    if medium == Medium.SOUND and hooked.kind != Kind.SEQ2SEQ:
        raise ManyheadsError(f"{hooked.name} cannot write a transcript; open it with its language model head")
    items = find_media(data, medium, notes)
    read = (
        _Images(hooked, items, encoding, notes)
        if medium == Medium.IMAGES
        else _Sounds(hooked, items, encoding, notes)
    )

    def default_count(wanted: int) -> int:
        return min(math.ceil(wanted / _TOKENS_AN_EXAMPLE[medium]), _MOST_BY_DEFAULT[medium])

    count = default_count(tokens) if positions is None else max(1, positions // read.positions())
    aside_count = min(default_count(held_out), math.ceil(count / 2))
    numbers = range(len(read.sources))
    aside = (
        _evenly(numbers, min(aside_count, math.ceil(len(numbers) / 5)))
        if held_out and len(numbers) > 1
        else []
    )
    rest = _evenly([number for number in numbers if number not in aside], count)
    if not held_out:
        return read.examples(rest, len(rest)), []
    return read.examples(rest, count), read.examples(aside, aside_count)


def _evenly(items: Sequence[Item], count: int) -> list[Item]:
    return [items[index] for index in spread_evenly([1] * len(items), count)]


class _Images:
    def __init__(
        self, hooked: HookedModel, items: list[MediaItem], encoding: str | None, notes: list[str]
    ) -> None:
        self.sources = items
        self._hooked = hooked
        self._encoding = encoding
        self._notes = notes
        self._labels = self._class_numbers()
        self._sentences = cycle(" ".join(record.text for record in built_in_prose()).split(". "))

    def positions(self) -> int:
        return len(self._example(self.sources[0], read_image(self.sources[0]), None))

    def examples(self, numbers: list[int], count: int) -> list[Example]:
        """Each image whole, and as many random crops of it as make up the count."""
        if 0 < len(numbers) < count:
            add_note(self._notes, "The images are few, so random crops of them were added.")
        examples = []
        for place, number in enumerate(track(numbers, "Reading images")):
            item = self.sources[number]
            image = read_image(item, self._notes)
            examples.append(self._example(item, image, self._labels.get(item.label)))
            rng = random.Random(number)
            for _ in range(place + len(numbers), count, len(numbers)):
                examples.append(self._example(item, _cropped(image, rng), None))
        return examples

    def _example(self, item: MediaItem, image: Any, label: int | None) -> Example:
        hooked = self._hooked
        pixels = hooked.tokenizer(images=image, return_tensors="pt")["pixel_values"][0]
        caption = self._caption(item) if hooked.layers[-1].stack == "text" else None
        return image_example(hooked.model, pixels, decoder_ids=caption, label=label, name=item.name)

    def _caption(self, item: MediaItem) -> list[int]:
        text = item.read_text(self._encoding) or (
            item.label and f"a photo of a {item.label.replace('_', ' ')}"
        )
        if not text:
            add_note(
                self._notes,
                "The text tower read built-in prose for images that have no caption in a .txt file.",
            )
            text = next(self._sentences)
        tokenizer = self._hooked.text_tokenizer
        return tokenizer(text, truncation=True, max_length=self._hooked.context)["input_ids"]

    def _class_numbers(self) -> dict[str | None, int]:
        if self._hooked.kind != Kind.CLASSIFIER:
            return {}
        labelled = {item.label: item.name for item in self.sources if item.label is not None}
        try:
            return {label: find_label(self._hooked.labels, label, name) for label, name in labelled.items()}
        except ManyheadsError:
            add_note(
                self._notes,
                "The images' folders or labels are not all classes of this model, so accuracy was not measured.",
            )
            return {}


def _cropped(image: Any, rng: random.Random) -> Any:
    side = math.sqrt(rng.uniform(_SMALLEST_CROP, 1))
    stretch = math.exp(rng.uniform(-0.15, 0.15))
    width = max(1, min(image.width, round(image.width * side * stretch)))
    height = max(1, min(image.height, round(image.height * side / stretch)))
    left = rng.randint(0, image.width - width)
    top = rng.randint(0, image.height - height)
    crop = image.crop((left, top, left + width, top + height))
    return crop.transpose(0) if rng.random() < 0.5 else crop  # Pillow's 0 swaps left and right


class _Sounds:
    """A recording is read in stretches as long as the model hears at once."""

    def __init__(
        self, hooked: HookedModel, items: list[MediaItem], encoding: str | None, notes: list[str]
    ) -> None:
        self._hooked = hooked
        self._encoding = encoding
        self._extractor = hooked.tokenizer.feature_extractor
        self.sources: list[tuple[MediaItem, int]] = []
        longest = self._extractor.chunk_length
        for item in items:
            seconds = sound_seconds(item, self._extractor.sampling_rate)
            starts = range(0, math.ceil(seconds - _SHORTEST_SOUND), longest)
            if not starts:
                add_note(notes, f"{item.name} is empty, and was not used.")
            if len(starts) > 1 and item.text:
                add_note(notes, f"The transcripts of recordings longer than {longest} seconds were not used.")
                item = replace(item, text=None)
            self.sources += [(item, start) for start in starts]
        if not self.sources:
            raise ManyheadsError("the recordings are all empty; give some speech")

    def positions(self) -> int:
        return self._hooked.model.config.max_source_positions

    def examples(self, numbers: list[int], _: int) -> list[Example]:
        return [self._example(*self.sources[number]) for number in track(numbers, "Transcribing")]

    def _example(self, item: MediaItem, start: int) -> Example:
        rate = self._extractor.sampling_rate
        samples = read_sound(item, start, self._extractor.chunk_length, rate)
        features = self._extractor(samples, sampling_rate=rate, return_tensors="pt")["input_features"][0]
        example = Example(
            [0] * self.positions(),
            media=features,
            name=f"{item.name} from {start} s" if start else item.name,
            heard=min(
                math.ceil(len(samples) / self._extractor.hop_length / COLUMNS_A_FRAME), self.positions()
            ),
            transcript=item.read_text(self._encoding),
        )
        written = transcribe(self._hooked, example)
        return replace(example, decoder_ids=written[:-1], targets=written[1:])
