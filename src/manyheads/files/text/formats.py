"""A file's format, which its name gives. Only a file without a known ending is judged by its content."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal, Self

from manyheads.errors import ManyheadsError
from manyheads.files.tables.binary import PARQUET_START, XLSX_START, read_parquet, read_workbook
from manyheads.files.tables.delimited import SEPARATORS, read_delimited
from manyheads.files.tables.json_rows import read_json
from manyheads.files.tables.rows import Row, plain_name
from manyheads.files.text.decoding import decode, file_name, read_bytes, split_lines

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
    known: Collection[str]
    notes: list[str] | None
    _bytes: Iterable[bytes] = ()
    _text: Iterable[str] = ()
    _opening: str = ""

    @classmethod
    def open(
        cls, path: Path, known: Collection[str], encoding: str | None = None, notes: list[str] | None = None
    ) -> Self:
        """`known` holds the plain names of the columns that the caller looks for."""
        chunks = read_bytes(path)
        start = next(chunks, b"")
        chunks = chain([start], chunks)
        if start.startswith(XLSX_START) and (suffix(path) == ".xlsx" or re.search(rb"xl/[a-z_]", start)):
            return cls(path, "xlsx", known, notes, chunks)
        if start.startswith(PARQUET_START + b"\x15") or (
            start and suffix(path) == ".parquet" and b"\0" in start
        ):
            return cls(path, "parquet", known, notes, chunks)
        text = filter(None, decode(chunks, file_name(path), encoding, notes))
        opening = next(text, "")
        kind = SUFFIXES.get(suffix(path), "text")
        if kind in ("xlsx", "parquet"):
            problem = f"is text, not {kind}" if opening else "is empty"
            raise ManyheadsError(f"{path} {problem}; export it again, or correct its name")
        if suffix(path) not in SUFFIXES:
            kind = _sniff(opening, known)
        return cls(path, kind, known, notes, (), chain([opening], text), opening)

    def looks_like_table(self) -> bool:
        return _sniff(self._opening, self.known) in ("json", "delimited")

    def lines(self) -> Iterator[str]:
        return split_lines(self._text, file_name(self.path))

    def rows(self) -> Iterator[Row]:
        if self._opening.startswith("```"):
            raise ManyheadsError(
                f"{file_name(self.path)} starts with a Markdown code fence; delete the ``` lines"
            )
        if self.format == "xlsx":
            return read_workbook(self.path, iter(self._bytes), self.known, self.notes)
        if self.format == "parquet":
            return read_parquet(self.path, iter(self._bytes))
        if self.format == "json" or (self.format == "text" and _JSON_START.match(self._opening)):
            return read_json(iter(self._text), file_name(self.path), self.known, self.notes)
        return read_delimited(self.lines(), file_name(self.path), self.known, self.notes)


def _sniff(opening: str, known: Collection[str]) -> Format:
    """The format of standard input, say. Prose must never be taken for anything else."""
    if _CONLLU_START.match(opening):
        return "conllu"
    if _JSON_START.match(opening):
        return "json"
    first_line = opening.lstrip().partition("\n")[0]
    for separator in SEPARATORS:
        cells = first_line.split(separator)
        names = sum(plain_name(cell) in known for cell in cells)
        # Prose has a space after its commas, and a header seldom does.
        bare = all(re.fullmatch(r'"?(?:\w[\w .:-]{0,40}\w|\w)?"?', cell) for cell in cells)
        if len(cells) > 1 and names and (bare or names == len(cells)):
            return "delimited"
    return "text"
