"""The one reader of users' text, whatever form it comes in."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from stat import S_ISDIR

from manyheads.errors import ManyheadsError
from manyheads.files.chats import read_messages
from manyheads.files.columns import Columns, choose_columns, holds_chat, known_names
from manyheads.files.decoding import STANDARD_INPUT, file_name, reporting_read_errors
from manyheads.files.formats import SUFFIXES, DataFile, suffix
from manyheads.files.hub_data import is_dataset, names_dataset, read_dataset, read_named_dataset
from manyheads.files.rows import Row, cell_text, whole_number
from manyheads.files.treebank import sentence_texts

__all__ = ["Columns", "Record", "read_records"]

_INFERRED = Columns()
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)


@dataclass(frozen=True)
class Record:
    """A text, or a chat in `messages`. `running` marks a line of plain text, which the next one continues."""

    text: str = ""
    pair: str | None = None
    target: str | None = None
    label: str | None = None
    messages: tuple[dict[str, str], ...] | None = None
    running: bool = False
    where: str = field(default="", compare=False)


def read_records(data: object, columns: Columns = _INFERRED) -> Iterator[Record]:
    """Stream a path, a list of paths, a list of texts or rows, or a `datasets` object, in one pass."""
    if isinstance(data, str | bytes):
        raise ManyheadsError(
            "data is a bare string, which could be a text or a file's name; pass [text] or Path(name)"
        )
    if isinstance(data, os.PathLike):
        data = [data]
    if isinstance(data, list | tuple) and any(isinstance(item, os.PathLike) for item in data):
        if not all(isinstance(item, os.PathLike) for item in data):
            raise ManyheadsError("data mixes paths with other things; pass only paths, or only texts")
        return _from_paths([Path(item) for item in data], columns)
    if is_dataset(data):
        return _require_text(_from_rows(read_dataset(data), columns), "the data set")
    # Iterating over a dict or a data frame would give its column names as the texts.
    if not isinstance(data, Iterable) or isinstance(data, Mapping) or hasattr(data, "columns"):
        raise ManyheadsError(
            f"data cannot be a {type(data).__name__}; pass a Path, a list of texts, a list of dicts "
            "(from a data frame, to_dict('records')) or a datasets object"
        )
    rows = (Row(f"data[{index}]", item) for index, item in enumerate(data))
    return _require_text(_from_rows(rows, columns), "data")


def _from_paths(paths: list[Path], columns: Columns) -> Iterator[Record]:
    # Every path is looked at first, so that a mistyped one does not wait behind a huge one.
    sources = [_from_path(path, columns, alone=len(paths) == 1) for path in paths]
    for path, records in zip(paths, sources, strict=True):
        yield from _require_text(records, file_name(path))


def _from_path(path: Path, columns: Columns, *, alone: bool) -> Iterator[Record]:
    with reporting_read_errors(file_name(path)):
        if path != STANDARD_INPUT:
            if names_dataset(path):
                return _from_rows(read_named_dataset(path), columns)
            if S_ISDIR(path.stat().st_mode):
                return (r for file in _files_in(path) for r in _from_file(file, columns, alone=False))
    return _from_file(path, columns, alone=alone)


def _files_in(folder: Path) -> list[Path]:
    files = sorted(
        path
        for path in folder.rglob("*")
        if suffix(path) in SUFFIXES
        and not path.is_dir()
        and not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(folder).parts)
    )
    if not files:
        raise ManyheadsError(f"the folder {folder} has no data files; they end in {', '.join(SUFFIXES)}")
    return [path for path in files if not _ABOUT_THE_DATA.match(path.name)] or files


def _from_file(path: Path, columns: Columns, *, alone: bool) -> Iterator[Record]:
    name = file_name(path)
    file = DataFile.open(path, known_names(columns))
    if file.format == "conllu":
        yield from (Record(text, where=where) for where, text in sentence_texts(file.lines(), name))
    elif file.format != "text":
        yield from _from_rows(file.rows(), columns)
    elif alone and columns != _INFERRED:
        # Naming a column says that this is a table, whatever the file is called.
        yield from _from_rows(file.rows(), columns)
    else:
        for number, line in enumerate(file.lines(), start=1):
            # One file's last word must not run into the next file's first.
            text = line if alone or line.endswith("\n") else line + "\n"
            yield Record(text, running=True, where=f"{name} line {number}")


def _from_rows(rows: Iterable[Row], given: Columns) -> Iterator[Record]:
    names: tuple[str, ...] | None = None
    chosen = given
    for where, cells in rows:
        if isinstance(cells, Mapping):
            cells = _flatten(cells)
            if not cells:
                continue
            if tuple(cells) != names:  # JSON rows need not all have the same fields.
                chosen = choose_columns(cells, given, where, guess=names is None or chosen.text in cells)
                names = tuple(cells)
            record = _record(cells, chosen, where)
        elif holds_chat(cells) and not isinstance(cells, str):
            record = Record(messages=read_messages(cells, where), where=where)
        elif cells is None or isinstance(cells, str):
            record = Record(cell_text(cells, "the text", where) or "", where=where)
        else:
            raise ManyheadsError(
                f"{where} is of type {type(cells).__name__}; each record must be a text, or named fields "
                'such as {"text": "...", "label": 1}'
            )
        if _has_text(record):
            yield record


def _record(cells: Mapping[str, object], columns: Columns, where: str) -> Record:
    def read(column: str | None) -> str | None:
        return None if column is None else cell_text(cells[column], column, where)

    label = read(columns.label)
    if label is not None:
        number = whole_number(label)
        label = label.strip() if number is None else str(number)
    record = Record("", read(columns.pair), read(columns.target), label, where=where)
    if columns.text is not None and holds_chat(cells[columns.text]):
        return replace(record, messages=read_messages(cells[columns.text], where))
    return replace(record, text=read(columns.text) or "")


def _flatten(cells: Mapping[object, object]) -> dict[str, object]:
    """Nested fields get dotted names, such as `translation.en`."""
    flat: dict[str, object] = {}
    pending = [(str(name), cell) for name, cell in reversed(list(cells.items()))]
    while pending:
        name, cell = pending.pop()
        if isinstance(cell, Mapping):
            pending += [(f"{name}.{inner}", value) for inner, value in reversed(list(cell.items()))]
        else:
            flat[name] = cell
    return flat


def _has_text(record: Record) -> bool:
    return bool(record.text.strip()) or any(message["content"] for message in record.messages or ())


def _require_text(records: Iterable[Record], name: str) -> Iterator[Record]:
    found = False
    for record in records:
        found = found or _has_text(record)
        yield record
    if not found:
        raise ManyheadsError(f"{name} holds no text; give some, or choose the right field with --column")
