"""CSV that a spreadsheet opens without running any of its text as a formula."""

import csv
import io
from collections.abc import Iterable, Sequence
from numbers import Number
from pathlib import Path

from manyheads.files.writing.atomic import write_file

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8. Numbers stay numbers, None is an empty cell, and a would-be formula gets an apostrophe."""
    content = io.StringIO()
    csv.writer(content).writerows([_cell(value) for value in row] for row in (header, *rows))
    write_file(path, content.getvalue())


def _cell(value: object) -> str:
    text = "" if value is None else str(value)
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if risky and not isinstance(value, Number) else text
