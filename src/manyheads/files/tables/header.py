"""Finding a table's header, and naming each row's cells after it."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import MISSING, Row, is_blank, plain_name

HEADER_WITHIN = 50
"""The header is one of a table's first rows; a title and notes may stand above it."""

_SPREADSHEET_ERRORS = frozenset(
    ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"]
)

Cells = Sequence[object]


def find_header(rows: Sequence[Cells], known: Collection[str]) -> int:
    """The index of the header: the first row, unless a later one is clearly made of column names."""
    widest = 0
    names_above = 0
    after_gap = False
    for index, row in enumerate(rows):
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


def count_known(row: Cells, known: Collection[str]) -> int:
    return len({plain_name(cell) for cell in row if len(str(cell)) < 200} & set(known))


def name_cells(
    rows: Iterable[tuple[str, Cells]], known: Collection[str], notes: list[str] | None
) -> Iterator[Row]:
    """Name each row's cells after the first row's. Empty rows and repeats of the header are skipped."""
    rows = iter(rows)
    header_where, header = next(rows, ("", []))
    names = ["" if is_blank(cell) else " ".join(str(cell).split()) for cell in header]
    for name in names:
        if plain_name(name) in known and names.count(name) > 1:
            raise ManyheadsError(f"{header_where} has two columns named {name!r}; rename one")
    # Other columns that share a name are told apart, so that none hides another.
    names = [
        f"{name}.{index + 1}" if name and name in names[:index] else name for index, name in enumerate(names)
    ]
    for where, cells in rows:
        if not "".join(map(str, cells)).strip():
            continue
        if len(header) > 1 and cells == header:
            add_note(notes, f"{where} repeats the header, and was skipped.")
            continue
        if str(cells[0]).strip().lower() in ("total", "grand total"):
            add_note(notes, f"{where} may be a row of totals. It was read like any other row.")
        cells = [None if cell in _SPREADSHEET_ERRORS else cell for cell in cells]
        if not all(map(is_blank, cells[len(names) :])):
            raise ManyheadsError(
                f"{where} has {len(cells)} cells, but the header has {len(names)}; "
                "put double quotes round any text that holds the separator"
            )
        if any(not name and not is_blank(cell) for name, cell in zip(names, cells, strict=False)):
            add_note(notes, f"A column with no name in the header at {header_where} was not used.")
        padded = [*cells, *[MISSING] * (len(names) - len(cells))]
        yield Row(where, {name: cell for name, cell in zip(names, padded, strict=False) if name})
