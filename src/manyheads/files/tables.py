"""CSV, TSV, xlsx and Parquet files as rows with named cells."""

import csv
import io
import json
import math
import re
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import RECORD_LIMIT, STANDARD_INPUT, file_name
from manyheads.files.extras import import_extra
from manyheads.files.notes import add_note
from manyheads.files.rows import MISSING, Row, is_blank, list_names, plain_name, with_class_names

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
_SPREADSHEET_ERRORS = frozenset(
    ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"]
)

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


def _name_cells(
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

    yield from _name_cells(numbered_rows(), known, notes)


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


def read_workbook(
    path: Path, chunks: Iterator[bytes], known: Collection[str], notes: list[str] | None
) -> Iterator[Row]:
    """The visible sheet whose header has the most known names, and every other with the same columns."""
    name = file_name(path)
    sheets, hidden = _read_sheets(b"".join(chunks), name)
    starts = {title: find_header(rows[:HEADER_WITHIN], known) for title, rows in sheets.items()}
    headers = {
        title: {plain_name(cell) for cell in rows[starts[title]] if not is_blank(cell)}
        for title, rows in sheets.items()
    }
    best = max(headers.values(), key=lambda header: (len(header & set(known)), len(header)), default=None)
    unread = [*hidden, *(title for title in sheets if headers[title] != best)]
    if unread:
        add_note(notes, f"Sheets of {name} that were not read: {list_names(unread)}.")
    for title, rows in sheets.items():
        if headers[title] != best:
            continue
        sheet = f"{name} sheet {title!r}" if len(sheets) > 1 else name
        start = starts[title]
        if not all(is_blank(cell) for row in rows[:start] for cell in row):
            add_note(
                notes, f"The header of {sheet} is at row {start + 1}. What stands above it was not used."
            )
        numbered = [(f"{sheet} row {number}", row) for number, row in enumerate(rows, start=1)]
        yield from _name_cells(numbered[start:], known, notes)


def _read_sheets(content: bytes, name: str) -> tuple[dict[str, list[Cells]], list[str]]:
    """The rows of each visible sheet, and the titles of the hidden ones. pandas gives NaN for an error such as #N/A."""
    import pandas

    import_extra("openpyxl", name)
    options = {"header": None, "dtype": object, "na_filter": False}
    with _reporting_damage(name, "an xlsx workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They concern styles.
        with pandas.ExcelFile(io.BytesIO(content), engine="openpyxl") as workbook:
            hidden = [sheet.title for sheet in workbook.book.worksheets if sheet.sheet_state != "visible"]
            values = workbook.parse(None, **options)
        typed = pandas.read_excel(io.BytesIO(content), None, engine_kwargs={"data_only": False}, **options)
    sheets = {
        title: _calculated_rows(values[title], typed[title])
        for title in values
        if title not in hidden and not values[title].empty
    }
    return sheets, hidden


def _calculated_rows(values: Any, typed: Any) -> list[Cells]:
    """A formula gives its stored result. One that no spreadsheet has calculated has "" or 0, and is an error."""
    from openpyxl.utils.escape import unescape

    values = values.reindex(index=typed.index, columns=typed.columns, fill_value="")
    is_formula = typed.map(lambda cell: str(cell).startswith("=")) & (typed != values)
    has_numbers = values.map(lambda cell: isinstance(cell, int | float) and abs(cell) > 0).any()
    uncalculated = is_formula & ((values == "") | ((values == 0) & ~has_numbers))
    return [
        [unescape(cell).replace("\r\n", "\n") if isinstance(cell, str) else cell for cell in row]
        for row in values.mask(uncalculated, math.nan).to_numpy(dtype=object)
    ]


def read_parquet(path: Path, chunks: Iterator[bytes]) -> Iterator[Row]:
    name = file_name(path)
    parquet = import_extra("pyarrow.parquet", name)
    with _seekable(path, chunks) as file, _reporting_damage(name, "a Parquet file"):
        table = parquet.ParquetFile(file, buffer_size=1024**2, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, use_threads=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        classes = _class_names(table.schema_arrow.metadata or {})
        for number, cells in enumerate(rows, start=1):
            yield Row(f"{name} row {number}", with_class_names(cells, classes))


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """The `datasets` library writes labels as numbers, and their names in the file's metadata."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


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
