"""Rows with named cells, and finding the header that names them."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain, pairwise
from typing import NamedTuple

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import check_record_size

HEADER_WITHIN = 50
"""Titles and notes may take this many rows above the header."""

CUT_OFF = object()
"""Stands for the cells that a short row lacks, which are not the same as empty ones."""


class Row(NamedTuple):
    """`cells` is a dict, except where a JSON file or a list holds a bare value such as a text."""

    where: str
    cells: object


class HeaderFit(NamedTuple):
    """How much a row looks like the header. The greatest wins, so at a tie the earliest does."""

    expected_names: int
    columns: int
    earliness: int

    @property
    def position(self) -> int:
        return -self.earliness


def plain_name(name: object) -> str:
    """A column's name without its case, spaces and punctuation: `Pronoun-offset` is `pronounoffset`."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))  # A data frame's empty cell.


def cell_text(cell: object, column: str, where: str) -> str | None:
    """A cell as the text that its author typed, or None if it is empty."""
    if cell is CUT_OFF:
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
        if column is None or (wanted in optional and cells[column] is CUT_OFF):
            continue
        if (text := cell_text(cells[column], column, row.where)) is not None:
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
    return ", ".join(shown[:30] + ["..."] * (len(shown) > 30)) or "(none)"


def whole_number(text: str) -> int | None:
    """The number that a spreadsheet may have saved as `1`, `1.0`, `1,0` or `1.00E+00`, if this is one."""
    text = unicodedata.normalize("NFKC", text.strip())
    # Three decimals could as well be thousands, and a leading zero makes a code.
    if not re.fullmatch(r"[-+]?(0|[1-9]\d{0,17})([.,]\d{1,2}|([.,]\d{1,18})?[eE]\+\d\d?)?", text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None


def find_header(rows: Sequence[Sequence[object]], expected: Collection[str]) -> HeaderFit:
    """The row with the most `expected` names or, failing any, the first that is as full as the table."""
    filled = [[cell for cell in row if not is_blank(cell)] for row in rows]
    fits = [
        HeaderFit(known, len(cells), -position)
        for position, cells in enumerate(filled)
        if (known := len({plain_name(cell) for cell in cells if len(str(cell)) < 200} & set(expected)))
        and (position == 0 or known > 1 or not any(_is_number(cell) for cell in cells))
    ]
    if fits:
        return max(fits)
    widths = [len(cells) for cells in filled if cells] or [0]
    usual = max(widths, key=lambda width: (widths.count(width), width))
    position = next((i for i, cells in enumerate(filled) if len(cells) >= usual), 0)
    return HeaderFit(0, usual, -position)


def name_cells(rows: Iterable[tuple[str, Sequence[object]]], expected: Collection[str]) -> Iterator[Row]:
    """Name each row's cells after the first row's. Empty rows, repeated headers and a total are skipped."""
    rows = iter(rows)
    header_where, header = next(rows, ("", []))
    names = ["" if is_blank(cell) else str(cell).strip() for cell in header]
    for name in names:
        if plain_name(name) in expected and names.count(name) > 1:
            raise ManyheadsError(f"{header_where} has two columns named {name!r}; rename one")
    filled = (row for row in rows if row[1] != header and not all(map(is_blank, row[1])))
    for (where, cells), following in pairwise(chain(filled, [("", [])])):
        if not following[1] and _is_total(cells):
            break
        if not all(is_blank(cell) for cell in cells[len(names) :]):
            raise ManyheadsError(
                f"{where} has {len(cells)} cells, but the header has {len(names)}; "
                "put double quotes round any text that holds the separator"
            )
        named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        yield Row(where, named | dict.fromkeys(filter(None, names[len(cells) :]), CUT_OFF))


def _is_total(cells: Sequence[object]) -> bool:
    first, *rest = (cell for cell in cells if not is_blank(cell))
    return plain_name(first) in ("total", "grandtotal") and all(map(_is_number, rest))


def _is_number(cell: object) -> bool:
    return re.fullmatch(r"[-+]?[\d.,]+", str(cell).strip()) is not None
