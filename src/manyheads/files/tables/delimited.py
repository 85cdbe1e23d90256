"""CSV and TSV files."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.tables.header import HEADER_WITHIN, Cells, count_known, find_header, name_cells
from manyheads.files.tables.rows import Row
from manyheads.files.text.decoding import RECORD_LIMIT

SEPARATORS = "\t,;|"
_SAMPLE_LINES = 5000
# Decoding lets neither of these characters through, so they can serve as markers.
_ONE_COLUMN = "\ufeff"
_KEPT_SPACE = "\0"
_QUOTES_DOUBLED = re.compile(r'"?[^"]*+(?:""[^"]*+)*+"?')


def read_delimited(
    lines: Iterator[str], name: str, known: Collection[str], notes: list[str] | None
) -> Iterator[Row]:
    """`known` holds the plain names of columns that the header is likely to have."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    sample = list(islice(lines, _SAMPLE_LINES)) or ["\n"]
    if re.fullmatch(r'"?sep=."?\s*', sample[0]):  # Excel's hint; the header shows the separator too.
        sample[0] = "\n"
    separator, start, header = max(
        (_find_header(sample, separator, known) for separator in (_ONE_COLUMN, *SEPARATORS)),
        key=lambda found: (count_known(found[2], known), len(found[2])),
    )
    lines = chain(sample, lines)
    # In a table typed as `a, b`, one space belongs to each separator. A second one starts an answer such as " Mary".
    spaced = {cell[0] for cell in header[1:] if cell} == {" "}
    if spaced:
        lines = (re.sub(rf'(?<={re.escape(separator)} ) (?! *")', _KEPT_SPACE, line) for line in lines)
    quoting: Any = csv.QUOTE_NONE if _quotes_are_text(sample[start:], separator) else csv.QUOTE_MINIMAL
    # The csv module, since pandas pads a short row in silence and does not say on which line a quote is open.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, quoting=quoting, strict=True)
    return name_cells(_numbered(reader, name), known, notes)


def _find_header(sample: list[str], separator: str, known: Collection[str]) -> tuple[str, int, list[str]]:
    rows = list(islice(csv.reader(sample, delimiter=separator), HEADER_WITHIN))
    start = find_header(rows, known)
    return separator, start, rows[start]


def _numbered(reader: Any, name: str) -> Iterator[tuple[str, Cells]]:
    where = f"{name} line 1"
    try:
        for cells in reader:
            yield where, [cell.replace(_KEPT_SPACE, " ") for cell in cells]
            where = f"{name} line {reader.line_num + 1}"
    except csv.Error as error:
        raise ManyheadsError(
            f"{where} has a quote that is not closed or not doubled ({error}); write a quote inside "
            'quoted text as "", or save the file again from a spreadsheet'
        ) from None


def _quotes_are_text(lines: list[str], separator: str) -> bool:
    """Spreadsheets quote a TSV file as they do CSV, while in a corpus a quote is just a character."""
    if separator not in ("\t", _ONE_COLUMN):
        return False
    rows = [line.strip("\n").split(separator) for line in lines if line.strip()]
    cells = [cell.strip() for row in rows for cell in row if '"' in cell]
    # A writer that quotes would have doubled every quote inside a cell.
    if not all(map(_QUOTES_DOUBLED.fullmatch, cells)):
        return True
    # Where every line is a whole row, no quote is left open to span lines.
    whole_rows = separator == "\t" and len({len(row) for row in rows}) == 1
    return whole_rows and any(cell.count('"') % 2 for cell in cells)
