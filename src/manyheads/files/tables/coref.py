"""Coreference tables in the layout of GAP (Webster et al. 2018): a pronoun and two candidates a row."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import cell_text, named_cells, plain_name, whole_number
from manyheads.files.text.decoding import file_name
from manyheads.files.text.formats import read_rows

_COLUMNS = ("Text", "Pronoun", "Pronoun-offset", "A", "A-offset", "A-coref", "B", "B-offset", "B-coref")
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
    rows = skipped = 0
    for row in read_rows(path, {plain_name(column) for column in _COLUMNS}, encoding, notes):
        rows += 1
        named = named_cells(row, _COLUMNS, notes=notes)
        cells = {name: cell_text(cell, name, row.where) or "" for name, cell in named.items()}
        try:
            pronoun, first, second = _spans(cells, row.where)
        except ManyheadsError:
            # Saving a table may pad its text or split its accents from their letters, which shifts the offsets.
            cells = {name: unicodedata.normalize("NFC", cell).strip() for name, cell in cells.items()}
            pronoun, first, second = _spans(cells, row.where)
        first_is_right = _truth(cells, "A-coref", row.where)
        if first_is_right == _truth(cells, "B-coref", row.where):
            skipped += 1
        else:
            right, wrong = (first, second) if first_is_right else (second, first)
            yield CorefExample(cells["Text"], pronoun, right, wrong)
    name = file_name(path)
    if skipped == rows:
        raise ManyheadsError(f"{name} has no row where just one of A-coref and B-coref is TRUE; add some")
    if skipped:
        add_note(notes, f"Rows of {name} without exactly one right candidate were skipped: {skipped:,}.")


def _spans(cells: dict[str, str], where: str) -> Iterator[tuple[int, int]]:
    for column in ("Pronoun", "A", "B"):
        offset = cells[f"{column}-offset"]
        start = whole_number(offset)
        if start is None or start < 0:
            raise ManyheadsError(f"{where}: {column}-offset is {offset!r}; write a whole number from 0 up")
        mention = cells[column].strip()
        found = cells["Text"][start : start + len(mention)]
        if found.replace("\xa0", " ") != mention.replace("\xa0", " "):
            raise ManyheadsError(
                f"{where}: at {column}-offset {start} the text has {found!r}, not {mention!r}; "
                "offsets count characters from 0"
            )
        yield start, start + len(mention)


def _truth(cells: dict[str, str], column: str, where: str) -> bool:
    truth = _TRUTHS.get(cells[column].strip().lower().removesuffix(".0"))
    if truth is None:
        raise ManyheadsError(f"{where}: {column} is {cells[column]!r}; write TRUE or FALSE")
    return truth
