"""CSV, TSV, xlsx and Parquet files as rows with named cells."""

import csv
import io
import re
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import RECORD_LIMIT, STANDARD_INPUT, file_name
from manyheads.files.extras import import_extra
from manyheads.files.rows import MISSING, Row, is_blank, plain_name

SEPARATORS = "\t,;|"
XLSX_START = b"PK\x03\x04"
PARQUET_START = b"PAR1"
HEADER_WITHIN = 50
"""The header is one of a table's first rows; a title and notes may stand above it."""

_SAMPLE_LINES = 5000
# Decoding lets neither of these characters through, so they can serve as markers.
_NO_SEPARATOR = "\ufeff"
_KEPT_SPACE = "\0"
_QUOTES_DOUBLED = re.compile(r'"?[^"]*+(?:""[^"]*+)*+"?')

Cells = Sequence[object]


def find_header(rows: Sequence[Cells], known: Collection[str]) -> int:
    """The index of the header: the first row, unless a later one is clearly made of column names."""
    widest = 0
    names_above = 0
    for index, row in enumerate(rows):
        width = sum(not is_blank(cell) for cell in row)
        names = _count_known(row, known)
        if names > 1 or (names == 1 and not names_above and width > max(widest, 1)):
            return index
        widest = max(widest, width)
        names_above += names
    return next((index for index, row in enumerate(rows) if not all(map(is_blank, row))), 0)


def _count_known(row: Cells, known: Collection[str]) -> int:
    return len({plain_name(cell) for cell in row if len(str(cell)) < 200} & set(known))


def _name_cells(rows: Iterable[tuple[str, Cells]], known: Collection[str]) -> Iterator[Row]:
    """Name each row's cells after the first row's. Empty rows and repeats of the header are skipped."""
    rows = iter(rows)
    header_where, header = next(rows, ("", []))
    names = ["" if is_blank(cell) else " ".join(str(cell).split()) for cell in header]
    for name in names:
        if plain_name(name) in known and names.count(name) > 1:
            raise ManyheadsError(f"{header_where} has two columns named {name!r}; rename one")
    for where, cells in rows:
        if all(map(is_blank, cells)) or (len(header) > 1 and cells == header):
            continue
        if not all(map(is_blank, cells[len(names) :])):
            raise ManyheadsError(
                f"{where} has {len(cells)} cells, but the header has {len(names)}; "
                "put double quotes round any text that holds the separator"
            )
        padded = [*cells, *[MISSING] * (len(names) - len(cells))]
        yield Row(where, {name: cell for name, cell in zip(names, padded, strict=False) if name})


def read_delimited(lines: Iterator[str], name: str, known: Collection[str]) -> Iterator[Row]:
    """CSV or TSV. `known` holds the plain names of columns that the header is likely to have."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    sample = list(islice(lines, _SAMPLE_LINES))
    if not any(map(str.strip, sample)):
        return
    if re.fullmatch(r'"?sep=."?\s*', sample[0]):  # Excel's hint; the header shows the separator too.
        sample[0] = "\n"
    separator, skipped, header = _find_layout(sample, known)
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

    yield from _name_cells(numbered_rows(), known)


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
    return max(layouts, key=lambda layout: (_count_known(layout[2], known), len(layout[2])))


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


def read_workbook(path: Path, chunks: Iterator[bytes], known: Collection[str]) -> Iterator[Row]:
    """The visible sheet whose header has the most known names, and every other with the same columns."""
    name = file_name(path)
    sheets = _visible_sheets(io.BytesIO(b"".join(chunks)), name)
    starts = {title: find_header(rows[:HEADER_WITHIN], known) for title, rows in sheets.items()}
    headers = {
        title: {plain_name(cell) for cell in rows[starts[title]] if not is_blank(cell)}
        for title, rows in sheets.items()
    }
    best = max(headers.values(), key=lambda header: (len(header & set(known)), len(header)), default=None)
    for title, rows in sheets.items():
        if headers[title] == best:
            sheet = f"{name} sheet {title!r}" if len(sheets) > 1 else name
            numbered = [(f"{sheet} row {number}", row) for number, row in enumerate(rows, start=1)]
            yield from _name_cells(numbered[starts[title] :], known)


def _visible_sheets(file: IO[bytes], name: str) -> dict[str, list[Cells]]:
    """A formula gives the value that was last calculated. An error, such as #N/A, is an empty cell."""
    import pandas

    unescape = import_extra("openpyxl.utils.escape", name).unescape

    def clean(cell: object) -> object:
        return unescape(cell).replace("\r\n", "\n") if isinstance(cell, str) else cell

    with _reporting_damage(name, "an xlsx workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They concern styles.
        with pandas.ExcelFile(file, engine="openpyxl") as workbook:
            titles = [sheet.title for sheet in workbook.book.worksheets if sheet.sheet_state == "visible"]
            frames = workbook.parse(titles, header=None, dtype=object, na_filter=False)
    return {
        title: [list(map(clean, row)) for row in frame.to_numpy()]
        for title, frame in frames.items()
        if not frame.empty
    }


def read_parquet(path: Path, chunks: Iterator[bytes]) -> Iterator[Row]:
    name = file_name(path)
    parquet = import_extra("pyarrow.parquet", name)
    with _seekable(path, chunks) as file, _reporting_damage(name, "a Parquet file"):
        table = parquet.ParquetFile(file, buffer_size=1024**2, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, use_threads=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, cells in enumerate(rows, start=1):
            yield Row(f"{name} row {number}", cells)


@contextmanager
def _seekable(path: Path, chunks: Iterator[bytes]) -> Iterator[IO[bytes]]:
    """Parquet keeps its index at the end, so a pipe or a gzipped file is first copied to disk."""
    if path != STANDARD_INPUT and path.is_file():
        with path.open("rb") as file:
            if file.read(len(PARQUET_START)) == PARQUET_START:
                yield file
                return
    with tempfile.TemporaryFile() as copy:
        try:
            copy.writelines(chunks)
            copy.flush()
        except OSError as error:
            raise ManyheadsError(
                f"cannot copy {file_name(path)} to a temporary file: {error.strerror}; give a plain file"
            ) from error
        yield copy


@contextmanager
def _reporting_damage(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (ManyheadsError, MemoryError):
        raise
    except Exception as error:  # Damage surfaces as any error of the zip, XML or Arrow code.
        raise ManyheadsError(f"{name} is damaged or is not {kind} ({error}); export it again") from error
