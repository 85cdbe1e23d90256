"""Coreference tables in the layout of GAP (Webster et al. 2018): a pronoun and two candidates a row."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import named_texts, plain_name, whole_number
from manyheads.files.text.decoding import file_name
from manyheads.files.text.formats import DataFile

_COLUMNS = ("Text", "Pronoun", "Pronoun-offset", "A", "A-offset", "A-coref", "B", "B-offset", "B-coref")
_MENTIONS = ("Pronoun", "A", "B")
_TRUTHS = dict.fromkeys(("true", "1", "yes"), True) | dict.fromkeys(("false", "0", "no"), False)


@dataclass(frozen=True)
class CorefExample:
    """The pronoun and its right and wrong candidates, as spans of characters in `text`."""

    text: str
    pronoun: tuple[int, int]
    right: tuple[int, int]
    wrong: tuple[int, int]


def read_coref(
    path: Path, *, encoding: str | None = None, notes: list[str] | None = None
) -> Iterator[CorefExample]:
    """The rows in which one candidate is right and the other wrong."""
    found = False
    skipped = 0
    for row in DataFile.open(path, {plain_name(column) for column in _COLUMNS}, encoding, notes).rows():
        cells = named_texts(row, _COLUMNS, notes=notes)
        cells["Text"] = _text_as_counted(cells)
        pronoun, first, second = (_span(cells, column, row.where) for column in _MENTIONS)
        first_is_right = _truth(cells, "A-coref", row.where)
        if first_is_right != _truth(cells, "B-coref", row.where):
            found = True
            right, wrong = (first, second) if first_is_right else (second, first)
            yield CorefExample(cells["Text"], pronoun, right, wrong)
        else:
            skipped += 1
    if skipped:
        add_note(
            notes, f"Rows of {file_name(path)} without exactly one right candidate were skipped: {skipped:,}."
        )
    if not found:
        raise ManyheadsError(
            f"{file_name(path)} has no row where just one of A-coref and B-coref is TRUE; add some"
        )


def _text_as_counted(cells: dict[str, str]) -> str:
    """Saving a table may pad its text or split its accents from their letters, which shifts the offsets."""
    written = cells["Text"]
    for text in (written, written.strip(), unicodedata.normalize("NFC", written).strip()):
        if all(_find_mention(cells, column, text) for column in _MENTIONS):
            return text
    return written


def _find_mention(cells: dict[str, str], column: str, text: str) -> tuple[int, int] | None:
    start = whole_number(cells[f"{column}-offset"])
    if start is None or start < 0:
        return None
    written = cells[column].strip()
    for mention in (written, unicodedata.normalize("NFC", written)):
        end = start + len(mention)
        if text[start:end].replace("\xa0", " ") == mention.replace("\xa0", " "):
            return start, end
    return None


def _span(cells: dict[str, str], column: str, where: str) -> tuple[int, int]:
    span = _find_mention(cells, column, cells["Text"])
    if span:
        return span
    offset = cells[f"{column}-offset"].strip()
    start = whole_number(offset)
    if start is None or start < 0:
        raise ManyheadsError(f"{where}: {column}-offset is {offset!r}; write a whole number, counting from 0")
    mention = cells[column].strip()
    raise ManyheadsError(
        f"{where}: at {column}-offset {start} the text has {cells['Text'][start : start + len(mention)]!r}, "
        f"not {mention!r}; offsets count characters from 0"
    )


def _truth(cells: dict[str, str], column: str, where: str) -> bool:
    truth = _TRUTHS.get(cells[column].strip().lower().removesuffix(".0"))
    if truth is None:
        raise ManyheadsError(f"{where}: {column} is {cells[column]!r}; write TRUE or FALSE")
    return truth
