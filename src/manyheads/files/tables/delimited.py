"""CSV and TSV files."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note
from manyheads.files.tables.header import HEADER_WITHIN, Cells, count_known, find_header, name_cells
from manyheads.files.tables.rows import Row
from manyheads.files.text.decoding import RECORD_LIMIT

SEPARATORS = "\t,;|"
_SAMPLE_LINES = 5000
# Decoding lets neither of these characters through, so they can serve as markers.
_NO_SEPARATOR = "\ufeff"
_KEPT_SPACE = "\0"
_QUOTES_DOUBLED = re.compile(r'"?[^"]*+(?:""[^"]*+)*+"?')


def read_delimited(
    lines: Iterator[str], name: str, known: Collection[str], notes: list[str] | None
) -> Iterator[Row]:
    """CSV or TSV. `known` holds the plain names of columns that the header is likely to have."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    sample = list(islice(lines, _SAMPLE_LINES))
    if not any(map(str.strip, sample)):
        return
    if re.fullmatch(r'"?sep=."?\s*', sample[0]):  # Excel's hint; the header shows the separator too.
        sample[0] = "\n"
    separator, skipped, header = _find_layout(sample, known)
    if any(map(str.strip, sample[:skipped])):
        add_note(notes, f"The header of {name} is at line {skipped + 1}. What stands above it was not used.")
    table = sample[skipped:]
    # In a table typed as `a, b`, one space after each separator belongs to the separator.
    spaced = len(header) > 1 and not re.search(rf"{re.escape(separator)}\S", table[0]) and " " in table[0]
    spaced = spaced and all(f"{separator} " in line for line in table[:2])
    body: Iterable[str] = chain(table, lines)
    if spaced:
        body = (re.sub(rf'(?<={re.escape(separator)} ) (?! *")', _KEPT_SPACE, line) for line in body)
    # The csv module, since pandas pads a short row in silence and does not say on which line a quote is open.
    reader = csv.reader(
        body,
        delimiter=separator,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if _quotes_are_text(table, separator) else csv.QUOTE_MINIMAL,
        strict=True,
    )

    def numbered_rows() -> Iterator[tuple[str, Cells]]:
        where = f"{name} line {skipped + 1}"
        try:
            for cells in reader:
                yield where, [cell.replace(_KEPT_SPACE, " ") for cell in cells]
                where = f"{name} line {skipped + reader.line_num + 1}"
        except csv.Error as error:
            raise ManyheadsError(
                f"{where} has a quote that is not closed or not doubled ({error}); write a quote inside "
                'quoted text as "", or save the file again from a spreadsheet'
            ) from None

    yield from name_cells(numbered_rows(), known, notes)


def _find_layout(sample: list[str], known: Collection[str]) -> tuple[str, int, Cells]:
    """The separator that gives the best header, the number of lines above that header, and the header."""
    layouts = []
    for separator in (_NO_SEPARATOR, *SEPARATORS):
        reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
        rows = []
        lines_read = [0]
        for row in islice(reader, HEADER_WITHIN):
            rows.append(row)
            lines_read.append(reader.line_num)
        index = find_header(rows, known)
        layouts.append((separator, lines_read[index], rows[index]))
    return max(layouts, key=lambda layout: (count_known(layout[2], known), len(layout[2])))


def _quotes_are_text(lines: list[str], separator: str) -> bool:
    """Spreadsheets quote a TSV file as they do CSV, while in a corpus a quote is just a character."""
    if separator not in ("\t", _NO_SEPARATOR):
        return False
    rows = [line.strip("\n").split(separator) for line in lines if line.strip()]
    cells = [cell.strip() for row in rows for cell in row if '"' in cell]
    # A writer that quotes would have doubled every quote inside a cell.
    if not all(map(_QUOTES_DOUBLED.fullmatch, cells)):
        return True
    # Where every line is a whole row, no quote is left open to span lines.
    whole_rows = separator == "\t" and len({len(row) for row in rows}) == 1
    return whole_rows and any(cell.count('"') % 2 for cell in cells)
