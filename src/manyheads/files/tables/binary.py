"""xlsx workbooks and Parquet files."""

import io
import json
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.extras import import_extra
from manyheads.files.notes import add_note
from manyheads.files.tables.header import Cells, count_known, find_header, name_cells
from manyheads.files.tables.rows import Row, list_names, plain_name, with_class_names


def read_workbook(stream: Any, name: str, known: Collection[str], notes: list[str] | None) -> Iterator[Row]:
    """The visible sheet whose header has the most known names, and every other with the same columns."""
    openpyxl = import_extra("openpyxl", name)
    content = io.BytesIO(stream.read())
    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles.
            values, typed = (openpyxl.load_workbook(content, data_only=only) for only in (True, False))
    except Exception as error:  # Damage surfaces as any error of the zip or XML code.
        raise ManyheadsError(f"{name} is damaged or is not an xlsx workbook ({error})") from error
    visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
    sheets = {sheet.title: _cells(sheet, typed[sheet.title]) for sheet in visible if any(sheet.values)}
    headers = {
        title: {plain_name(cell) for cell in rows[find_header(rows, known)] if cell is not None}
        for title, rows in sheets.items()
    }
    best = max(headers.values(), key=lambda header: (count_known(header, known), len(header)), default=set())
    if unread := [sheet.title for sheet in values if any(sheet.values) and headers.get(sheet.title) != best]:
        add_note(notes, f"Sheets of {name} that were not read: {list_names(unread)}.")
    for title, rows in sheets.items():
        if headers[title] == best:
            where = f"{name} sheet {title!r} row" if len(sheets) > 1 else f"{name} row"
            yield from name_cells(((f"{where} {n}", row) for n, row in enumerate(rows, 1)), known, notes)


def _cells(sheet: Any, typed: Any) -> list[Cells]:
    """A formula gives its stored result. Some programs that calculate nothing store 0 for every one."""
    from openpyxl.utils.escape import unescape

    formulas = [sheet[cell.coordinate] for row in typed for cell in row if cell.data_type == "f"]
    if not any(cell.value for cell in formulas):
        for cell in formulas:
            cell.value = "#N/A"
    return [
        [unescape(cell).replace("\r\n", "\n") if isinstance(cell, str) else cell for cell in row]
        for row in sheet.values
    ]


def read_parquet(stream: Any, name: str) -> Iterator[Row]:
    parquet = import_extra("pyarrow.parquet", name)
    with ExitStack() as stack:
        if not (isinstance(stream.raw, io.BufferedReader) and stream.seekable()):
            # Parquet keeps its index at the end, so a pipe or a gzipped file is first copied to disk.
            shutil.copyfileobj(stream, stream := stack.enter_context(tempfile.TemporaryFile()))
        try:
            table = parquet.ParquetFile(stream, buffer_size=1024**2, pre_buffer=False)
            # The `datasets` library writes labels as numbers, and their names in the file's metadata.
            info = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            batches = table.iter_batches(batch_size=256, use_threads=False)
            for number, cells in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Row(f"{name} row {number}", with_class_names(cells, info.get("features", {})))
        except Exception as error:  # Arrow has many errors of its own.
            raise ManyheadsError(f"{name} is damaged or is not a Parquet file ({error})") from error
