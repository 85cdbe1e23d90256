"""Finding a table's header, and naming each row's cells after it."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, repeat

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import MISSING, Row, is_blank, plain_name

HEADER_WITHIN = 50
"""The header is one of a table's first rows; a title and notes may stand above it."""

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!)")

Cells = Sequence[object]


def find_header(rows: Sequence[Cells], known: Collection[str]) -> int:
    """The index of the header: the first row, unless a later one is clearly made of column names."""
    widest = 0
    names_above = 0
    after_gap = False
    for index, row in enumerate(rows[:HEADER_WITHIN]):
        width = sum(not is_blank(cell) for cell in row)
        names = count_known(row, known)
        if names > 1 and (after_gap or not names_above):
            return index
        if names == 1 and not names_above and (width > max(widest, 1) or (after_gap and widest == 1)):
            return index
        widest = max(widest, width)
        names_above += names
        after_gap = width == 0
    return next((index for index, row in enumerate(rows) if not all(map(is_blank, row))), 0)


def count_known(row: Collection[object], known: Collection[str]) -> int:
    return len({plain_name(cell) for cell in row if len(str(cell)) < 200} & set(known))


def name_cells(
    rows: Iterator[tuple[str, Cells]], known: Collection[str], notes: list[str] | None
) -> Iterator[Row]:
    """`rows` has each row's place and cells. Empty rows and repeats of the header are skipped."""
    opening = list(islice(rows, HEADER_WITHIN))
    if not opening:
        return
    start = find_header([cells for _, cells in opening], known)
    header_where, header = opening[start]
    if not all(is_blank(cell) for _, cells in opening[:start] for cell in cells):
        add_note(notes, f"The header is at {header_where}. What stands above it was not used.")
    names = ["" if is_blank(cell) else " ".join(str(cell).split()) for cell in header]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            if plain_name(name) in known:
                raise ManyheadsError(f"{header_where} has two columns named {name!r}; rename one")
            names[index] = f"{name}.{index + 1}"
    for where, cells in chain(opening[start + 1 :], rows):
        if all(map(is_blank, cells)):
            continue
        if len(header) > 1 and cells == header:
            add_note(notes, f"{where} repeats the header, and was skipped.")
            continue
        if str(cells[0]).strip().lower() in ("total", "grand total"):
            add_note(notes, f"{where} may be a row of totals. It was read like any other row.")
        cells = [None if _SPREADSHEET_ERROR.fullmatch(str(cell)) else cell for cell in cells]
        if not all(map(is_blank, cells[len(names) :])):
            raise ManyheadsError(
                f"{where} has {len(cells)} cells, but the header has {len(names)}; "
                "put double quotes round any text that holds the separator"
            )
        if any(not name and not is_blank(cell) for name, cell in zip(names, cells, strict=False)):
            add_note(notes, f"A column with no name in the header at {header_where} was not used.")
        padded = zip(names, chain(cells, repeat(MISSING)), strict=False)
        yield Row(where, {name: cell for name, cell in padded if name})
