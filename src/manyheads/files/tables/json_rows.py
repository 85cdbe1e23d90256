"""JSON and JSON Lines, streamed one record at a time."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain

from manyheads.errors import ManyheadsError
from manyheads.files.chats import holds_chat, is_turn
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import Row, list_names, plain_name
from manyheads.files.text.decoding import RECORD_LIMIT, check_record_size

_DECODER = json.JSONDecoder()
_TURN_KEYS = {"role", "content", "from", "value", "name", "tool_calls", "tool_call_id", "weight"}
_CONTENT = re.compile(r"\S")


def read_json(
    chunks: Iterator[str], name: str, known: Collection[str], notes: list[str] | None = None
) -> Iterator[Row]:
    """Rows from an array, from values that follow one another, or from one object that wraps a table."""
    scanner = _Scanner(chunks, name)
    first = True
    while scanner.peek():
        if scanner.peek() == "[":
            yield from _array_rows(scanner)
        else:
            row = scanner.value()
            yield from _unwrap(row, known, notes) if first and not scanner.peek() else [row]
        first = False


def _array_rows(scanner: "_Scanner") -> Iterator[Row]:
    items = scanner.items()
    first = next(items, None)
    if first is None:
        return
    items = chain([first], items)
    is_chat = isinstance(first.cells, dict) and is_turn(first.cells) and first.cells.keys() <= _TURN_KEYS
    if is_chat or isinstance(first.cells, int):
        # The array is one row: a conversation, or a sequence of token ids.
        yield Row(first.where, [item.cells for item in items])
    else:
        yield from items


def _unwrap(row: Row, known: Collection[str], notes: list[str] | None = None) -> Iterator[Row]:
    """A file's only object may be `{"data": [rows]}`, `{"text": [...], "label": [...]}` or simply a row."""
    whole = row.cells
    items: list[object] | None = None
    if isinstance(whole, dict) and whole and not _is_one_row(whole):
        named = [value for key, value in whole.items() if plain_name(key) in known]
        lists = [value for value in whole.values() if isinstance(value, list) and value]
        tables = [value for value in lists if isinstance(value[0], dict)]
        columns = _columns(whole)
        if named and columns:
            items = [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
        elif isinstance(whole.get("columns"), list) and _is_grid(whole.get("data"), len(whole["columns"])):
            items = [dict(zip(map(str, whole["columns"]), cells, strict=True)) for cells in whole["data"]]
        elif not any(isinstance(value, str) for value in named) and len(tables) == 1:
            items = tables[0]
        elif not named and len(lists) == 1 and isinstance(lists[0][0], str):
            items = lists[0]
        unused = [key for key, value in whole.items() if value is not items]
        if items is not None and 0 < len(unused) < len(whole):
            add_note(
                notes, f"Fields beside the rows at {row.where} that were not used: {list_names(unused)}."
            )
    if items is None:
        yield row
    else:
        yield from (Row(f"{row.where} record {number}", item) for number, item in enumerate(items, start=1))


def _columns(table: dict[str, object]) -> list[list[object]]:
    """The values as equally long columns, if they are: lists, or pandas' objects keyed by row number."""
    columns = []
    for value in table.values():
        if isinstance(value, dict) and all(key.isdecimal() for key in value):
            value = list(value.values())
        if not isinstance(value, list) or any(isinstance(cell, dict) for cell in value):
            return []
        columns.append(value)
    return columns if len({len(column) for column in columns}) == 1 else []


def _is_grid(rows: object, width: int) -> bool:
    return isinstance(rows, list) and all(isinstance(row, list) and len(row) == width for row in rows)


def _is_one_row(fields: dict[str, object]) -> bool:
    """A chat and a sequence of token ids are lists too, but not of rows."""
    return "input_ids" in fields or any(map(holds_chat, fields.values()))


class _Scanner:
    """Holds only as much of the text as the value being read needs."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks = chunks
        self._name = name
        self._text = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """Skip white space, and give the next character, or "" at the end."""
        while True:
            found = _CONTENT.search(self._text, self._position)
            if found:
                self._advance(found.start())
                return found[0]
            self._advance(len(self._text))
            if not self._read_more():
                return ""

    def value(self) -> Row:
        self.peek()
        where = f"{self._name} line {self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error with a line break after it is not for want of text.
                if self._text.find("\n", error.pos) < 0:
                    check_record_size(len(self._text[self._position :].encode()), where)
                    if self._read_more():
                        continue
                raise self._malformed(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise self._malformed("nested too deeply, or a number is too long", self._position) from None
            near_end = end >= len(self._text) - len("e+")
            if near_end and isinstance(value, int | float) and self._read_more():
                continue  # The number may go on.
            check_record_size(len(self._text[self._position : end].encode()), where)
            self._advance(end)
            return Row(where, value)

    def items(self) -> Iterator[Row]:
        """The items of the array that starts here."""
        self._advance(self._position + 1)
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self._advance(self._position + 1)
            elif self.peek() != "]":
                raise self._malformed("Expecting ',' or ']'", self._position)
        self._advance(self._position + 1)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double the unread text, so that parsing a long value again and again stays linear."""
        unread = self._text[self._position :]
        added = []
        size = 0
        for chunk in self._chunks:
            added.append(chunk)
            size += len(chunk)
            if size > min(len(unread), RECORD_LIMIT - len(unread)):
                break
        if added:
            self._text = "".join([unread, *added])
            self._position = 0
        return bool(added)

    def _malformed(self, reason: str, position: int) -> ManyheadsError:
        line = self._line + self._text.count("\n", self._position, position)
        inside = f", in the record that starts on line {self._line}" if line != self._line else ""
        reason = reason.removesuffix(" at").removesuffix(" starting")
        found = self._text[position : position + 20].partition("\n")[0]
        return ManyheadsError(
            f"{self._name} line {line} is not valid JSON ({reason}, at {found!r}){inside}; repair or delete that record"
        )
