"""xlsx workbooks and Parquet files."""

import io
import json
import math
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from manyheads.errors import ManyheadsError
from manyheads.files.extras import import_extra
from manyheads.files.notes import add_note
from manyheads.files.tables.header import HEADER_WITHIN, Cells, find_header, name_cells
from manyheads.files.tables.rows import Row, is_blank, list_names, plain_name, with_class_names
from manyheads.files.text.decoding import STANDARD_INPUT, file_name

XLSX_START = b"PK\x03\x04"
PARQUET_START = b"PAR1"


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
        yield from name_cells(numbered[start:], known, notes)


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
