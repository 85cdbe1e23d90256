"""Rows with named cells, and the text and numbers in those cells."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import check_record_size

MISSING = object()
"""Stands for the cells that a short row lacks, which are not the same as empty ones."""


class Row(NamedTuple):
    """`cells` is a dict, except where a JSON file or a list holds a bare value such as a text."""

    where: str
    cells: object


def plain_name(name: object) -> str:
    """A column's name without its case, spaces and punctuation: `Pronoun-offset` is `pronounoffset`."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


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
    try:
        check_record_size(len(text.encode()), where)
    except UnicodeEncodeError:
        raise ManyheadsError(
            f"{where}: {column!r} holds half of a character (a lone surrogate); repair or delete it"
        ) from None
    return text


def named_texts(row: Row, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, str]:
    """The cells of a table whose columns are fixed. An optional one is left out if it is empty."""
    cells = {str(name): cell for name, cell in row.cells.items()} if isinstance(row.cells, Mapping) else {}
    texts = {}
    for wanted in (*required, *optional):
        column = find_column(cells, wanted, row.where)
        if column is None and wanted in required:
            raise ManyheadsError(
                f"{row.where} has no field {wanted!r}; it has {list_names(cells)}, "
                f"and needs {list_names(required)}"
            )
        if column is None or (wanted in optional and cells[column] is MISSING):
            continue
        text = cell_text(cells[column], column, row.where)
        if text is not None:
            texts[wanted] = text
        elif wanted in required:
            raise ManyheadsError(f"{row.where}: {column!r} is empty; fill it in or delete the row")
    return texts


def find_column(names: Iterable[str], wanted: str, where: str) -> str | None:
    """The column called `wanted`: exactly or, failing that, in another case or with other spacing."""
    names = list(names)
    matches = [wanted] if wanted in names else [n for n in names if plain_name(n) == plain_name(wanted)]
    if len(matches) > 1:
        raise ManyheadsError(f"{where} has the columns {list_names(matches)}; rename all but one")
    return matches[0] if matches else None


def list_names(names: Iterable[str]) -> str:
    shown = [repr(name if len(name) <= 40 else name[:37] + "...") for name in names]
    if len(shown) > 30:
        shown[30:] = ["..."]
    return ", ".join(shown) or "(none)"


def whole_number(text: str) -> int | None:
    """The number that a spreadsheet may have saved as `1`, `1.0`, `1,0` or `1.00E+00`, if this is one."""
    text = unicodedata.normalize("NFKC", text.strip())
    # Three decimals could as well be thousands, and a leading zero makes a code.
    if not re.fullmatch(r"[-+]?(0|[1-9]\d{0,17})([.,]\d{1,2}|([.,]\d{1,18})?[eE]\+\d\d?)?", text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None
