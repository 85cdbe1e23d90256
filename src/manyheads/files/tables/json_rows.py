"""JSON and JSON Lines, streamed one record at a time."""

import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, groupby, islice
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.chats import holds_chat, is_turn
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import Row, list_names, plain_name
from manyheads.files.text.decoding import RECORD_LIMIT, check_record_size
from manyheads.files.text.typed import strict_json

_DECODER = json.JSONDecoder()
_TURN_KEYS = {"role", "content", "from", "value", "name", "tool_calls", "tool_call_id", "weight"}
_NEXT_VALUE = re.compile(r"[^\s,]")


def read_json(
    pieces: Iterator[str], name: str, known: Collection[str], notes: list[str] | None = None
) -> Iterator[Row]:
    """Rows from a list, from values that follow one another, or from one object that wraps a table."""
    values = _scan(pieces, name)
    opening = list(islice(values, 2))
    if len(opening) == 1 and not opening[0][0]:
        yield from _unwrap(opening[0][1], known, notes)
        return
    for in_list, group in groupby(chain(opening, values), lambda value: value[0]):
        rows = (row for _, row in group)
        where, first = next(rows)
        if in_list and (isinstance(first, int) or (is_turn(first) and first.keys() <= _TURN_KEYS)):
            # The list is one row: a sequence of token ids, or a conversation.
            yield Row(where, [first, *(row.cells for row in rows)])
        else:
            yield from chain([Row(where, first)], rows)


def _scan(pieces: Iterator[str], name: str) -> Iterator[tuple[int, Row]]:
    """Each outermost value, or each item of an outermost list. Items of one list share a number, and others have 0."""
    unread = io.StringIO()
    line = 1
    brackets = 0  # of outermost lists, so odd inside one
    next_try = 0
    for piece in chain(pieces, [""]):  # The empty piece marks the end.
        unread.write(piece)
        if piece and unread.tell() < next_try:
            continue
        text = strict_json(unread.getvalue(), is_whole=not piece)
        done = 0
        while found := _NEXT_VALUE.search(text, done):
            line += text.count("\n", done, found.start())
            done = found.start()
            if found[0] == "[]"[brackets % 2]:
                brackets += 1
                done += 1
                continue
            try:
                value, end = _DECODER.raw_decode(text, done)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error with no line break after it may be for want of text.
                if piece and text.find("\n", error.pos) < 0:
                    break
                raise ManyheadsError(
                    f"the record at {name} line {line} is not valid JSON ({error.msg}: "
                    f"{text[error.pos : error.pos + 20]!r}); repair or delete it"
                ) from None
            except (RecursionError, ValueError):
                raise ManyheadsError(
                    f"{name} line {line} is nested too deeply, or has a huge number"
                ) from None
            if piece and isinstance(value, int | float) and end + len("e+") >= len(text):
                break  # A number may go on.
            check_record_size(end - done, f"{name} line {line}")
            yield brackets % 2 * brackets, Row(f"{name} line {line}", value)
            line += text.count("\n", done, end)
            done = end
        unread = io.StringIO()
        check_record_size(unread.write(text[done:]), f"{name} line {line}")
        next_try = min(
            2 * unread.tell() + 2**16, RECORD_LIMIT
        )  # so that parsing a long value anew stays linear
    if brackets % 2:
        raise ManyheadsError(f"{name} line {line} is not valid JSON, as the file ends inside its list")


def _unwrap(row: Row, known: Collection[str], notes: list[str] | None) -> list[Row]:
    """A file's only object may be `{"data": [rows]}`, `{"text": [...], "label": [...]}` or simply a row."""
    whole = row.cells
    if not isinstance(whole, dict) or "input_ids" in whole or any(map(holds_chat, whole.values())):
        return [row]
    named = [value for key, value in whole.items() if plain_name(key) in known]
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    tables = [value for value in lists if isinstance(value[0], dict)]
    # pandas writes each column as an object keyed by row number, or else the names apart from the cells.
    columns = [list(value.values()) if _is_numbered(value) else value for value in whole.values()]
    if named and not tables and _is_grid(columns):
        items = [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
    elif isinstance(whole.get("data"), list) and _is_grid([whole.get("columns"), *whole["data"]]):
        items = [dict(zip(map(str, whole["columns"]), cells, strict=True)) for cells in whole["data"]]
    elif len(tables) == 1 and not any(isinstance(value, str) for value in named):
        items = tables[0]
    elif len(lists) == 1 and isinstance(lists[0][0], str) and not named:
        items = lists[0]
    else:
        return [row]
    unused = [key for key, value in whole.items() if value is not items]
    if 0 < len(unused) < len(whole):
        add_note(notes, f"Fields beside the rows at {row.where} that were not used: {list_names(unused)}.")
    return [Row(f"{row.where} record {number}", item) for number, item in enumerate(items, start=1)]


def _is_numbered(value: object) -> bool:
    return isinstance(value, dict) and all(key.isdecimal() for key in value)


def _is_grid(rows: list[Any]) -> bool:
    return all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows)
