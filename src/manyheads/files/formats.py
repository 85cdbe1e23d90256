"""Telling a file's format, from its content where that is certain and otherwise from its name."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal, Self

from manyheads.errors import ManyheadsError
from manyheads.files.binary_tables import PARQUET_START, XLSX_START, read_parquet, read_workbook
from manyheads.files.decoding import decode, file_name, read_bytes, split_lines
from manyheads.files.delimited import SEPARATORS, read_delimited
from manyheads.files.headers import Row, plain_name
from manyheads.files.json_rows import read_json

Format = Literal["text", "delimited", "json", "conllu", "xlsx", "parquet"]

SUFFIXES: dict[str, Format] = {
    ".txt": "text",
    ".md": "text",
    ".csv": "delimited",
    ".tsv": "delimited",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".conllu": "conllu",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
}
_TITLE_LINES = 10
_JSON_START = re.compile(
    r"""\s* (?: (?:\[\s*){0,2} \{\s* "[^"\n]*" \s*:              # an object, perhaps in a list
              | \[\s* "(?:[^"\\\n]|\\.)*" \s* (?:,\s*"|\]\s*$) )  # a list of texts
    """,
    re.VERBOSE,
)
_CONLLU_START = re.compile(r"\s*(?:#.*\n)*1(?:-\d+)?(?:\t[^\t\n]+){9}\n")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class DataFile:
    """An open file, to be read once: by `rows` if it is a table, and otherwise by `lines`."""

    path: Path
    format: Format
    expected: Collection[str]
    _bytes: Iterator[bytes]
    _text: Iterator[str]

    @classmethod
    def open(cls, path: Path, expected: Collection[str]) -> Self:
        """`expected` holds the plain names of the columns that the caller looks for."""
        pieces = read_bytes(path)
        start = next(pieces, b"")
        pieces = chain([start], pieces)
        if start.startswith(XLSX_START) and (suffix(path) == ".xlsx" or re.search(rb"xl/[a-z_]", start)):
            return cls(path, "xlsx", expected, pieces, iter(()))
        if start.startswith(PARQUET_START + b"\x15") or (
            start and suffix(path) == ".parquet" and b"\0" in start
        ):
            return cls(path, "parquet", expected, pieces, iter(()))
        text = decode(pieces, file_name(path))
        opening = next(text, "")
        kind = SUFFIXES.get(suffix(path), "text")
        if kind in ("xlsx", "parquet"):
            problem = f"is text, not {kind}" if opening else "is empty"
            raise ManyheadsError(f"{path} {problem}; export it again, or correct its name")
        if kind == "text" and suffix(path) != ".md":
            kind = _sniff(opening, expected)
        return cls(path, kind, expected, iter(()), chain([opening], text))

    def lines(self) -> Iterator[str]:
        return split_lines(self._text, file_name(self.path))

    def rows(self) -> Iterator[Row]:
        if self.format == "xlsx":
            return read_workbook(self.path, self._bytes, self.expected)
        if self.format == "parquet":
            return read_parquet(self.path, self._bytes)
        if self.format == "json":
            return read_json(self._text, file_name(self.path), self.expected)
        return read_delimited(self.lines(), file_name(self.path), self.expected)


def _sniff(opening: str, expected: Collection[str]) -> Format:
    """Standard input has no name, and spreadsheets save tables as .txt. Prose must never match here."""
    if _CONLLU_START.match(opening):
        return "conllu"
    if _JSON_START.match(opening):
        return "json"
    for index, line in enumerate(opening.lstrip().split("\n")[:_TITLE_LINES]):
        for separator in SEPARATORS:
            cells = line.split(separator)
            known = sum(plain_name(cell) in expected for cell in cells)
            # Prose has a space after its commas, and a header seldom does.
            bare = all(re.fullmatch(r'"?(?:\w[\w .:-]{0,40}\w|\w)?"?', cell) for cell in cells)
            convincing = known and (bare or known == len(cells)) if index == 0 else bare and known > 1
            if len(cells) > 1 and convincing:
                return "delimited"
    return "text"
