"""Rows with named cells, and the text and numbers in those cells."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note, note_odd_characters
from manyheads.files.text.decoding import check_record_size

_STRING_OR_GAP = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|\}\s+\{""")

MISSING = object()
"""Stands for the cells that a short row lacks, which are not the same as empty ones."""


class Row(NamedTuple):
    """`cells` is a dict, except where a JSON file or a list holds a bare value such as a text."""

    where: str
    cells: Any


@dataclass(frozen=True)
class ClassLabel:
    """A cell that holds the index of one of its data set's named classes."""

    index: int
    names: tuple[str, ...]

    def __str__(self) -> str:
        return str(self.index)


def with_class_names(cells: dict[str, object], features: Mapping[str, Any]) -> dict[str, object]:
    """`features` are as the `datasets` library writes them in JSON. It marks an unlabelled row with -1."""
    for column, feature in features.items():
        index = cells.get(column)
        if isinstance(index, int) and "names" in feature:
            known = 0 <= index < len(feature["names"])
            cells[column] = ClassLabel(index, tuple(feature["names"])) if known else None
    return cells


def plain_name(name: object) -> str:
    """A column's name without its case, spaces and punctuation: `Pronoun-offset` is `pronounoffset`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def is_near_miss(column: str, name: str) -> bool:
    """Whether a column's name looks like a slip for this one: `lable`, `corrupted`, `completions`."""
    return SequenceMatcher(None, plain_name(column), plain_name(name)).ratio() >= 0.8


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))  # A data frame's empty cell.


def cell_text(cell: object, column: str, where: str) -> str | None:
    """A cell as the text that its author typed, or None if it is empty."""
    if cell is MISSING:
        raise ManyheadsError(
            f"{where} ends before the column {column!r}; complete or delete the row, "
            "and put double quotes round any text that holds a line break"
        )
    if is_blank(cell):
        return None
    if isinstance(cell, dict | list | tuple | bytes):
        raise ManyheadsError(f"{where}: {column!r} holds a {type(cell).__name__}; it must hold text")
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ManyheadsError(f"{where}: {column!r} holds half of a character; repair or delete it")
    check_record_size(len(text), where)
    return text


def named_cells(
    row: Row, required: Sequence[str], optional: Sequence[str] = (), *, notes: list[str] | None = None
) -> dict[str, object]:
    """The cells of a table whose columns are fixed, under those names. An empty optional one is left out.

    Any other column is named in `notes`, or refused if it looks like a slip for an optional one that is absent.
    """
    cells = {str(name): cell for name, cell in row.cells.items()} if isinstance(row.cells, Mapping) else {}
    columns = {wanted: find_column(cells, wanted, row.where) for wanted in (*required, *optional)}
    unused = [name for name in cells if name not in columns.values()]
    found = {}
    for wanted, column in columns.items():
        if column is None and wanted in required:
            raise ManyheadsError(
                f"{row.where} has no field {wanted!r}; it has {list_names(cells)}, and needs {list_names(required)}"
            )
        if column is None:
            if slips := [name for name in unused if is_near_miss(name, wanted) or wanted in plain_name(name)]:
                raise ManyheadsError(f"{row.where} has the field {slips[0]!r} and no {wanted!r}; rename it")
        elif wanted in required and is_blank(cells[column]):
            raise ManyheadsError(f"{row.where}: {column!r} is empty; fill it in or delete the row")
        elif wanted in required or not (is_blank(cells[column]) or cells[column] is MISSING):
            found[wanted] = cells[column]
    source = re.sub(r"( (line|row|record) \d+)+$|\[\d+\]$", "", row.where)
    note_odd_characters(notes, [json.dumps(found, ensure_ascii=False, skipkeys=True, default=str)], source)
    if unused:
        add_note(notes, f"Columns of {source} that were not used: {list_names(unused)}.")
    return found


def parse_literal(text: str) -> object:
    """The list or object that a cell holds, written as JSON or as pandas writes it. None if it holds neither."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # A list that has been through Parquet is a numpy array, which is written without commas.
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or "}, {", text.strip()))
    return None


def find_column(names: Iterable[str], wanted: str, where: str) -> str | None:
    """The column called `wanted`: exactly or, failing that, in another case or with other spacing."""
    names = list(names)
    matches = [wanted] if wanted in names else [n for n in names if plain_name(n) == plain_name(wanted)]
    if len(matches) > 1:
        raise ManyheadsError(f"{where} has the columns {list_names(matches)}; rename all but one")
    return matches[0] if matches else None


def list_names(names: Iterable[str]) -> str:
    shown = [repr(name if len(name) <= 40 else name[:37] + "...") for name in names]
    return ", ".join(shown if len(shown) <= 30 else [*shown[:30], "..."]) or "(none)"


def whole_number(text: str) -> int | None:
    """The number that a spreadsheet may have saved as `1`, `1.0`, `1,0` or `1.00E+00`, if this is one."""
    text = unicodedata.normalize("NFKC", text.strip())
    # Three decimals could as well be thousands, and a leading zero makes a code.
    if not re.fullmatch(r"[-+]?(0|[1-9]\d{0,14})([.,]\d{1,2}|([.,]\d{1,18})?[eE]\+\d\d?)?", text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number == int(number) else None
