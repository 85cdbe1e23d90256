"""One chat, from a file or from a list of messages."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.chats import is_turn, read_messages
from manyheads.files.text.decoding import file_name
from manyheads.files.text.formats import read_rows
from manyheads.files.text.records import Record, read_records

_FIELDS = ("role", "content", "from", "value", "messages", "conversations")


def read_one_chat(source: object, encoding: str | None, notes: list[str]) -> Record:
    """The rows are the chat's messages, or there is one row, which holds a chat as a data set's rows do."""
    name = "messages"
    if isinstance(source, str | PathLike):
        name = file_name(Path(source))
        rows = [row.cells for row in read_rows(Path(source), _FIELDS, encoding, notes)]
    else:
        rows = list(source) if isinstance(source, list | tuple) else [source]
    if len(rows) == 1 and isinstance(rows[0], list):
        rows = rows[0]
    if rows and is_turn(rows[0]):
        return Record(messages=read_messages(rows, name, notes), where=name)
    if len(rows) > 1:
        raise ManyheadsError(f"{name} has {len(rows):,} rows that are not messages; give one chat at a time")
    if rows and isinstance(rows[0], Mapping) and (record := next(read_records(rows, notes=notes))).messages:
        return record
    raise ManyheadsError(f'{name} holds no chat; write it as [{{"role": "user", "content": "..."}}]')
