"""CSV and TSV, with the separator, the header and the use of quotes worked out from the content."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain, islice

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import RECORD_LIMIT, check_record_size
from manyheads.files.headers import HEADER_WITHIN, Row, find_header, name_cells

SEPARATORS = "\t,;|"
_NO_SEPARATOR, _KEPT_SPACE = "\ufeff", "\0"  # Decoding lets neither through.
_QUOTED_PART = re.compile(r'"?[^"]*+(?:""[^"]*+)*+"?')
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 1000, 1024**2


def read_delimited(lines: Iterator[str], name: str, expected: Collection[str]) -> Iterator[Row]:
    """`expected` holds the plain names of columns that the header is likely to have."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    sample = _sample(lines)
    # Excel's "sep=;" line is a title like any other, once it cannot be taken for two cells.
    top = ["" if re.fullmatch(r'"?sep=."?\s*', line) else line for line in sample[:HEADER_WITHIN]]
    fits = {each: find_header([_split_loosely(line, each) for line in top], expected) for each in SEPARATORS}
    separator = max(fits, key=fits.__getitem__)
    start = fits[separator].position
    table = [line for line in sample[start:] if line.strip()]
    if not table:
        return
    if separator not in table[0]:
        separator = _NO_SEPARATOR
    splitter = _Splitter(chain(sample[start:], lines), name, start, separator, table)
    yield from name_cells(splitter.rows(), expected)


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    return sample


def _split_loosely(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:_SAMPLE_CHARACTERS]], delimiter=separator, skipinitialspace=True), [])


class _Splitter:
    """Lines to cells.

    CSV must follow the quoting rules. TSV comes in two kinds: spreadsheets quote it like CSV, while
    in corpora a quote is just a character. A quoted reading is taken only where it works out.
    """

    def __init__(
        self, lines: Iterator[str], name: str, number: int, separator: str, table: list[str]
    ) -> None:
        self._lines, self._name, self._number, self._separator = lines, name, number, separator
        self._ahead: deque[str] = deque()
        self._width = len(_split_loosely(table[0], separator))
        self._may_be_literal = separator in ("\t", _NO_SEPARATOR)
        self._spaced = all(f"{separator} " in line for line in table[:2]) and not re.search(
            rf"{re.escape(separator)}\S", table[0]
        )
        # A writer that quotes would have doubled every quote inside a cell.
        self._literal = self._may_be_literal and not all(
            _QUOTED_PART.fullmatch(cell.strip()) for line in table for cell in line.split(separator)
        )

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        while (line := self._peek(0)) is not None:
            where = f"{self._name} line {self._number + 1}"
            cells, used = self._split(line, where)
            for _ in range(used):
                self._ahead.popleft()
            self._number += used
            yield where, cells

    def _split(self, line: str, where: str) -> tuple[list[str], int]:
        """The next row's cells, and the number of lines that it takes."""
        literal = line.removesuffix("\n").split(self._separator)
        if '"' not in line and not self._spaced:
            return literal, 1
        # Two full rows in succession are not one row with a line break in it.
        telling = self._literal or self._separator == "\t"
        alone = telling and self._is_whole(line) and self._next_is_whole()
        if alone and self._literal:
            return literal, 1
        reader = csv.reader(
            map(self._protect_spaces, [line] if alone else self._coming(where)),
            delimiter=self._separator,
            skipinitialspace=self._spaced,
            strict=True,
        )
        try:
            cells = next(reader)
        except csv.Error as error:
            if self._may_be_literal:
                return literal, 1
            raise ManyheadsError(
                f"{where} has a quote that is not closed or not doubled ({error}); write a quote inside "
                'quoted text as "", or save the file again from a spreadsheet'
            ) from None
        if alone and len(cells) != self._width:
            return literal, 1
        return [cell.replace(_KEPT_SPACE, " ") for cell in cells], reader.line_num

    def _protect_spaces(self, line: str) -> str:
        """In a table typed as `a, b`, only the first space belongs to the separator."""
        if not self._spaced:
            return line
        return re.sub(rf'(?<={re.escape(self._separator)} ) (?! *")', _KEPT_SPACE, line)

    def _is_whole(self, line: str) -> bool:
        return line.count(self._separator) == self._width - 1

    def _next_is_whole(self) -> bool:
        following = (self._peek(index) for index in range(1, HEADER_WITHIN))
        line = next((line for line in following if line != "\n"), None)
        return line is None or self._is_whole(line)

    def _coming(self, where: str) -> Iterator[str]:
        index = size = 0
        while (line := self._peek(index)) is not None:
            size += len(line.encode())
            check_record_size(size - 1, f"the text at {where}, whose quote may never be closed,")
            yield line
            index += 1

    def _peek(self, index: int) -> str | None:
        if index == len(self._ahead):
            self._ahead.extend(islice(self._lines, 1))
        return self._ahead[index] if index < len(self._ahead) else None
