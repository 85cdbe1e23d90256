"""xlsx workbooks and Parquet files."""

import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import STANDARD_INPUT, file_name
from manyheads.files.extras import import_extra
from manyheads.files.headers import HEADER_WITHIN, Row, find_header, name_cells, plain_name

XLSX_START, PARQUET_START = b"PK\x03\x04", b"PAR1"


def read_workbook(path: Path, pieces: Iterator[bytes], expected: Collection[str]) -> Iterator[Row]:
    """The visible sheet with the likeliest header, and every other that has the same columns."""
    name = file_name(path)
    openpyxl = import_extra("openpyxl", name)
    with _seekable(path, pieces, XLSX_START) as file, _reporting(name, "an xlsx workbook"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern styles.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            sheets = []
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some writers record a wrong size.
                top = list(islice(sheet.values, HEADER_WITHIN))
                fit = find_header(top, expected)
                if sheet.sheet_state == "visible" and fit.columns:
                    sheets.append((fit, {plain_name(cell) for cell in top[fit.position] if cell}, sheet))
            best = max(sheets, key=lambda entry: entry[0][:2], default=None)
            for fit, columns, sheet in sheets:
                if best and columns == best[1]:
                    index = f"{name} sheet {sheet.title!r}" if len(sheets) > 1 else name
                    yield from name_cells(_sheet_rows(sheet, fit.position, index), expected)


def _sheet_rows(sheet: Any, start: int, index: str) -> Iterator[tuple[str, list[object]]]:
    from openpyxl.utils.escape import unescape

    width = 0
    for number, values in islice(enumerate(sheet.values, start=1), start, None):
        width = width or len(values)
        cells = [unescape(v).replace("\r\n", "\n") if isinstance(v, str) else v for v in values[:width]]
        yield f"{index} row {number}", cells + [None] * (width - len(cells))


def read_parquet(path: Path, pieces: Iterator[bytes]) -> Iterator[Row]:
    name = file_name(path)
    parquet = import_extra("pyarrow.parquet", name)
    with _seekable(path, pieces, PARQUET_START) as file, _reporting(name, "a Parquet file"):
        table = parquet.ParquetFile(file, buffer_size=1024**2, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, use_threads=False)
        for number, cells in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield Row(f"{name} row {number}", cells)


@contextmanager
def _seekable(path: Path, pieces: Iterator[bytes], start: bytes) -> Iterator[IO[bytes]]:
    """Both formats keep their index at the end, so a pipe or a gzipped file is first copied to disk."""
    if path != STANDARD_INPUT and path.is_file():
        with path.open("rb") as file:
            if file.read(len(start)) == start:
                yield file
                return
    with tempfile.TemporaryFile() as copy:
        try:
            copy.writelines(pieces)
            copy.flush()
        except OSError as error:
            raise ManyheadsError(
                f"cannot copy {file_name(path)} to a temporary file: {error.strerror}; give a plain file"
            ) from error
        yield copy


@contextmanager
def _reporting(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (ManyheadsError, MemoryError):
        raise
    except Exception as error:  # Damage surfaces as any error of the zip, XML or Arrow code.
        raise ManyheadsError(f"{name} is damaged or is not {kind} ({error}); export it again") from error
