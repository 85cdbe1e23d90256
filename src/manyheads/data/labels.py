"""The data's labels as a classifier's output numbers."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import list_names, plain_name

_SHORTEST_ABBREVIATION = 3


def find_label(labels: Mapping[int, str], label: str, where: str) -> int:
    """A label given as the model's name for it, in any case, or as its number."""
    numbers = {str(number): number for number in labels}
    numbers |= {_folded(name): number for number, name in labels.items()}
    number = numbers.get(_folded(label), numbers.get(_folded(label).removesuffix(".")))
    if number is None:
        known = ", ".join(f"{number} or {name}" for number, name in labels.items())
        raise ManyheadsError(f"{where}: the label {label!r} is not one of the model's: {known}")
    return number


def match_classes(labels: Mapping[int, str], classes: Sequence[str], notes: list[str]) -> list[int]:
    """The model's number for each of a data set's classes: by name, or by order where no name is shared."""
    matches = _matches(tuple(labels.items()), tuple(classes))
    found = [number for number in matches if number is not None]
    if len(set(found)) == len(classes):
        return found
    in_order = all(number in (None, index) for index, number in enumerate(matches))
    if not in_order or len(classes) != len(labels):
        raise ManyheadsError(
            f"the data set's classes are {list_names(classes)}, and the model's are {list_names(labels.values())}; "
            "put the model's names or numbers in a column of the data, and choose it with --label-column"
        )
    pairs = ", ".join(f"{name!r} as {labels[index]!r}" for index, name in enumerate(classes[:10]))
    add_note(
        notes, f"The data set's classes are not named as the model's, so they were taken in order: {pairs}."
    )
    return list(range(len(classes)))


@lru_cache(maxsize=8)  # Every row asks, and there may be hundreds of classes.
def _matches(labels: tuple[tuple[int, str], ...], classes: tuple[str, ...]) -> list[int | None]:
    return [_by_name(dict(labels), name) for name in classes]


def _by_name(labels: Mapping[int, str], name: str) -> int | None:
    """The label of this name or, failing that, the only one that abbreviates it or that it abbreviates: `neg`."""
    same = [number for number, label in labels.items() if _folded(label) == _folded(name)]
    same = same or [number for number, label in labels.items() if plain_name(label) == plain_name(name)]
    same = same or [number for number, label in labels.items() if _abbreviates(label, name)]
    return same[0] if len(same) == 1 else None


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).strip().casefold()


def _abbreviates(first: str, second: str) -> bool:
    short, long = sorted((plain_name(first), plain_name(second)), key=len)
    return len(short) >= _SHORTEST_ABBREVIATION and long.startswith(short) and not re.search(r"\d", long)
