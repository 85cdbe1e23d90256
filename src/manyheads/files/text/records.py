"""The one reader of users' text, whatever form it comes in."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from stat import S_ISDIR

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note, note_odd_characters
from manyheads.files.tables.columns import Columns, known_names
from manyheads.files.tables.hub_data import is_dataset, names_dataset, read_dataset, read_named_dataset
from manyheads.files.tables.rows import Row, list_names
from manyheads.files.text.decoding import STANDARD_INPUT, check_encoding, file_name, reporting_read_errors
from manyheads.files.text.formats import SUFFIXES, DataFile, suffix
from manyheads.files.text.row_records import Record, records_from_rows
from manyheads.files.text.treebank import sentence_texts

__all__ = ["Columns", "Record", "read_records", "visible_files"]

_INFERRED = Columns()
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)


def read_records(
    data: object, columns: Columns = _INFERRED, *, encoding: str | None = None, notes: list[str] | None = None
) -> Iterator[Record]:
    """Stream a path, a list of paths, a list of texts or rows, or a `datasets` object, in one pass.

    `notes` gains what was left unused, and is complete once the last record has been taken.
    """
    check_encoding(encoding)
    if isinstance(data, str | bytes):
        raise ManyheadsError(
            "data is a bare string, which could be a text or a file's name; pass [text] or Path(name)"
        )
    if isinstance(data, os.PathLike):
        data = [data]
    if isinstance(data, list | tuple) and any(isinstance(item, os.PathLike) for item in data):
        if not all(isinstance(item, os.PathLike) for item in data):
            raise ManyheadsError("data mixes paths with other things; pass only paths, or only texts")
        return _PathReader(columns, encoding, notes).read([Path(item) for item in data])
    if is_dataset(data):
        return _checked(
            records_from_rows(read_dataset(data), columns, "the data set", notes), "the data set", notes
        )
    # Iterating over a dict or a data frame would give its column names as the texts.
    if not isinstance(data, Iterable) or isinstance(data, Mapping) or hasattr(data, "columns"):
        raise ManyheadsError(
            f"data cannot be a {type(data).__name__}; pass a Path, a list of texts, a list of dicts "
            "(from a data frame, to_dict('records')) or a datasets object"
        )
    rows = (Row(f"data[{index}]", item) for index, item in enumerate(data))
    return _checked(records_from_rows(rows, columns, "the data", notes), "data", notes)


def visible_files(folder: Path) -> list[Path]:
    """Without the hidden files that operating systems and editors leave behind."""
    return sorted(
        path
        for path in folder.rglob("*")
        if not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(folder).parts)
        and (path.is_symlink() or not path.is_dir())
    )


@dataclass(frozen=True)
class _PathReader:
    columns: Columns
    encoding: str | None
    notes: list[str] | None

    def read(self, paths: list[Path]) -> Iterator[Record]:
        # Every path is looked at first, so that a mistyped one does not wait behind a huge one.
        sources = [self._open(path, alone=len(paths) == 1) for path in paths]
        for path, records in zip(paths, sources, strict=True):
            yield from _checked(records, file_name(path), self.notes)

    def _open(self, path: Path, *, alone: bool) -> Iterator[Record]:
        with reporting_read_errors(file_name(path)):
            if path != STANDARD_INPUT and names_dataset(path):
                return records_from_rows(read_named_dataset(path), self.columns, str(path), self.notes)
            if path != STANDARD_INPUT and S_ISDIR(path.stat().st_mode):
                return chain.from_iterable(self._file(file, alone=False) for file in self._files_in(path))
        return self._file(path, alone=alone)

    def _files_in(self, folder: Path) -> list[Path]:
        visible = visible_files(folder)
        files = [path for path in visible if suffix(path) in SUFFIXES and not path.is_dir()]
        if not files:
            raise ManyheadsError(f"the folder {folder} has no data files; they end in {', '.join(SUFFIXES)}")
        files = [path for path in files if not _ABOUT_THE_DATA.match(path.name)] or files
        unread = [str(path.relative_to(folder)) for path in sorted(set(visible) - set(files))]
        if unread:
            add_note(self.notes, f"Files in {folder} that were not read: {list_names(unread)}.")
        return files

    def _file(self, path: Path, *, alone: bool) -> Iterator[Record]:
        name = file_name(path)
        file = DataFile.open(path, known_names(self.columns), self.encoding, self.notes)
        # Naming a column says that this is a table, whatever the file is called.
        named_table = alone and self.columns != _INFERRED
        if file.format == "conllu":
            yield from (Record(text, where=where) for where, text in sentence_texts(file.lines(), name))
        elif file.format != "text" or named_table:
            yield from records_from_rows(file.rows(), self.columns, name, self.notes)
        else:
            if file.looks_like_table():
                add_note(
                    self.notes, f"{name} was read as running text. To read it as a table, give --column."
                )
            for number, line in enumerate(file.lines(), start=1):
                # One file's last word must not run into the next file's first.
                text = line if alone or line.endswith("\n") else line + "\n"
                yield Record(text, running=True, where=f"{name} line {number}")


def _checked(records: Iterable[Record], name: str, notes: list[str] | None) -> Iterator[Record]:
    found = False
    for record in records:
        found = found or not record.is_empty()
        note_odd_characters(notes, record.texts(), name)
        yield record
    if not found:
        raise ManyheadsError(f"{name} holds no text; give some, or choose the right field with --column")
