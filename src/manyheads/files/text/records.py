"""The one reader of users' text, whatever form it comes in."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from stat import S_ISDIR

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note, note_odd_characters
from manyheads.files.tables.columns import Columns, known_names
from manyheads.files.tables.hub_data import is_dataset, names_dataset, read_dataset, read_named_dataset
from manyheads.files.tables.rows import Row, list_names
from manyheads.files.text.decoding import STANDARD_INPUT, file_name, open_bytes, reporting_read_errors
from manyheads.files.text.formats import SUFFIXES, DataFile, suffix
from manyheads.files.text.row_records import Record, records_from_rows
from manyheads.files.text.treebank import parse_sentences, surface_text

__all__ = ["Columns", "Record", "read_records", "visible_files"]

_INFERRED = Columns()
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)


def read_records(
    data: object, columns: Columns = _INFERRED, *, encoding: str | None = None, notes: list[str] | None = None
) -> Iterator[Record]:
    """Stream a path, a list of paths, a list of texts or rows, or a `datasets` object, in one pass.

    `notes` gains what was left unused, and is complete once the last record has been taken.
    """
    if isinstance(data, str | bytes):
        raise ManyheadsError(
            "data is a bare string, which could be a text or a file's name; pass [text] or Path(name)"
        )
    if isinstance(data, os.PathLike):
        data = [data]
    if isinstance(data, list | tuple) and any(isinstance(item, os.PathLike) for item in data):
        if not all(isinstance(item, os.PathLike) for item in data):
            raise ManyheadsError("data mixes paths with other things; pass only paths, or only texts")
        return _read_paths([Path(item) for item in data], columns, encoding, notes)
    if is_dataset(data):
        rows = read_dataset(data, "the data")
    # Iterating over a dict or a data frame would give its column names as the texts.
    elif isinstance(data, Iterable) and not isinstance(data, Mapping) and not hasattr(data, "columns"):
        rows = (Row(f"data[{index}]", item) for index, item in enumerate(data))
    else:
        raise ManyheadsError(
            f"data cannot be a {type(data).__name__}; pass a Path, a list of texts, a list of dicts "
            "(from a data frame, to_dict('records')) or a datasets object"
        )
    return _checked(records_from_rows(rows, columns, "the data", notes), "the data", notes)


def visible_files(path: Path) -> list[Path]:
    """A folder's files, without the hidden ones that systems and editors leave behind. A file gives itself."""
    with reporting_read_errors(file_name(path)):
        if path == STANDARD_INPUT or not S_ISDIR(path.stat().st_mode):
            return [path]
        return sorted(
            file
            for file in path.rglob("*")
            if not any(part.startswith((".", "~$", "__MACOSX")) for part in file.relative_to(path).parts)
            and (file.is_symlink() or not file.is_dir())
        )


def _read_paths(
    paths: list[Path], columns: Columns, encoding: str | None, notes: list[str] | None
) -> Iterator[Record]:
    # Every path is looked at first, so that a mistyped one does not wait behind a huge one.
    files = {path: _data_files(path, notes) for path in paths if not names_dataset(path)}
    for path in paths:
        if path in files:
            alone = paths == files[path]
            records = (each for file in files[path] for each in _read(file, columns, encoding, notes, alone))
            yield from _checked(records, file_name(path), notes)
        else:
            rows = read_named_dataset(path)
            yield from _checked(records_from_rows(rows, columns, str(path), notes), str(path), notes)


def _data_files(path: Path, notes: list[str] | None) -> list[Path]:
    visible = visible_files(path)
    files = [file for file in visible if file == path or (suffix(file) in SUFFIXES and not file.is_dir())]
    if not files:
        raise ManyheadsError(f"the folder {path} has no data files; they end in {', '.join(SUFFIXES)}")
    files = [file for file in files if not _ABOUT_THE_DATA.match(file.name)] or files
    if unread := [str(file.relative_to(path)) for file in sorted(set(visible) - set(files))]:
        add_note(notes, f"Files in {path} that were not read: {list_names(unread)}.")
    return files


def _read(
    path: Path, columns: Columns, encoding: str | None, notes: list[str] | None, alone: bool
) -> Iterator[Record]:
    name = file_name(path)
    with open_bytes(path) as stream:
        file = DataFile(path, stream, known_names(columns), encoding, notes)
        if file.format == "conllu":
            for tokens in parse_sentences(file.lines(), name):
                yield Record(surface_text(tokens)[0], where=tokens[0]["where"])
        # Naming a column says that this is a table, whatever the file is called.
        elif file.format != "text" or (alone and columns != _INFERRED):
            yield from records_from_rows(file.rows(), columns, name, notes)
        else:
            if file.looks_like in ("json", "delimited"):
                add_note(notes, f"{name} was read as running text. To read it as a table, give --column.")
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
