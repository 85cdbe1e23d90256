"""A file's format, which its name gives. Only a file without a known ending is judged by its content."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.tables.binary import read_parquet, read_workbook
from manyheads.files.tables.delimited import SEPARATORS, read_delimited
from manyheads.files.tables.json_rows import read_json
from manyheads.files.tables.rows import Row, plain_name
from manyheads.files.text.decoding import decode, file_name, open_bytes, whole_lines
from manyheads.files.text.typed import unfenced

SUFFIXES = {
    **dict.fromkeys((".txt", ".md"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    ".conllu": "conllu",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
}
_BINARY_STARTS = {"xlsx": rb"(?s)PK\x03\x04.*xl/[a-z_]", "parquet": rb"PAR1\x15"}
# An object, perhaps in a list, or else a list of texts.
_JSON_START = re.compile(r'\s*((\[\s*){0,2}\{\s*"[^"\n]*"\s*:|\[\s*"([^"\\\n]|\\.)*"\s*(,\s*"|\]\s*$))')
_CONLLU_START = re.compile(r"\s*(#.*\n)*1(-\d+)?(\t[^\t\n]+){9}\n")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(
    path: Path, known: Collection[str], encoding: str | None = None, notes: list[str] | None = None
) -> Iterator[Row]:
    """A table of any format. `known` holds the plain names of the columns that the caller looks for."""
    with open_bytes(path) as stream:
        yield from DataFile(path, stream, known, encoding, notes).rows()


class DataFile:
    """An open file, to be read once: by `rows` if it is a table, and otherwise by `lines`."""

    def __init__(
        self, path: Path, stream: Any, known: Collection[str], encoding: str | None, notes: list[str] | None
    ) -> None:
        self._name = file_name(path)
        self._stream = stream
        self._known = known
        self._notes = notes
        binary = next(
            (kind for kind, start in _BINARY_STARTS.items() if re.match(start, stream.peek())), None
        )
        named = binary or SUFFIXES.get(suffix(path))
        pieces = decode(stream, self._name, encoding, notes)
        if named not in (None, "text"):
            pieces = unfenced(pieces)
        opening = [] if named in _BINARY_STARTS else list(islice(pieces, 100))
        self._pieces = chain(opening, pieces)
        if "".join(opening).startswith("version https://git-lfs."):
            raise ManyheadsError(f"{self._name} is only a Git LFS pointer; run `git lfs pull` in its folder")
        self.looks_like = _sniff("".join(opening), known)
        self.format = named or self.looks_like

    def lines(self) -> Iterator[str]:
        return whole_lines(self._pieces, self._name)

    def rows(self) -> Iterator[Row]:
        kind = self.looks_like if self.format == "text" else self.format
        if kind == "parquet":
            return read_parquet(self._stream, self._name)
        if kind == "xlsx":
            return read_workbook(self._stream, self._name, self._known, self._notes)
        if kind == "json":
            return read_json(self._pieces, self._name, self._known, self._notes)
        return read_delimited(self.lines(), self._name, self._known, self._notes)


def _sniff(opening: str, known: Collection[str]) -> str:
    """The format of standard input, say. Prose must never be taken for anything else."""
    if _CONLLU_START.match(opening):
        return "conllu"
    if _JSON_START.match(opening):
        return "json"
    for separator in SEPARATORS:
        cells = opening.lstrip().partition("\n")[0].split(separator)
        names = sum(plain_name(cell) in known for cell in cells)
        # Prose has a space after its commas, and a header seldom does.
        bare = all(re.fullmatch(r'"?(?:\w[\w .:-]{0,40}\w|\w)?"?', cell) for cell in cells)
        if len(cells) > 1 and names and (bare or names == len(cells)):
            return "delimited"
    return "text"
