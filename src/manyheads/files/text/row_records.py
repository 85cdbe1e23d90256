"""From rows, whatever their source, to records: a text, a chat or token ids each."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.chats import (
    ChatColumns,
    Message,
    holds_chat,
    is_turn,
    message_text,
    read_chat,
    read_tools,
)
from manyheads.files.notes import add_note
from manyheads.files.tables.columns import Columns, Layout, choose_layout, known_names
from manyheads.files.tables.rows import (
    ClassLabel,
    Row,
    cell_text,
    is_blank,
    list_names,
    plain_name,
    whole_number,
)
from manyheads.files.text.token_ids import Ids, read_token_ids

# Rows that are looked at before the columns are chosen: at least, and at most while a column has only empty cells.
_LOOK_AHEAD = 20
_LONGEST_LOOK_AHEAD = 1000


@dataclass(frozen=True)
class Record:
    """A text, a chat in `messages`, or token `ids`.

    `running` marks a line of plain text, which the next one continues. `score` is the similarity of a pair.
    `classes` are the data set's names for its labels, where `label` is an index among them.
    """

    text: str = ""
    pair: str | None = None
    target: str | None = None
    label: str | None = None
    messages: tuple[Message, ...] | None = None
    running: bool = False
    tools: tuple[Any, ...] | None = None
    ids: Ids | None = None
    type_ids: Ids | None = None
    score: float | None = None
    classes: tuple[str, ...] | None = None
    where: str = field(default="", compare=False)
    layout: Layout = field(default=Layout(), compare=False, repr=False)

    def texts(self) -> list[str]:
        return [self.text, self.pair or "", self.target or "", *map(message_text, self.messages or ())]

    def is_empty(self) -> bool:
        return not self.ids and not any(text.strip() for text in self.texts())


def records_from_rows(
    rows: Iterable[Row], given: Columns, name: str, notes: list[str] | None
) -> Iterator[Record]:
    """`name` is what the notes call the source."""
    named_rows = (Row(where, _named_cells(cells, where)) for where, cells in rows)
    # An empty cell does not say what its column holds, so read on until each column has shown another.
    typical: dict[str, object] = {}
    first_rows = []
    for row in islice(named_rows, _LONGEST_LOOK_AHEAD):
        first_rows.append(row)
        typical |= _first_seen(row.cells, typical)
        if len(first_rows) >= _LOOK_AHEAD and typical.keys() >= row.cells.keys():
            break
    layouts: dict[tuple[str, ...], Layout] = {}  # JSON rows need not all have the same fields.
    layout: Layout | None = None
    empty_rows = 0
    first_empty = ""
    for where, cells in chain(first_rows, named_rows):
        if new := _first_seen(cells, typical):
            typical |= new
            layouts.clear()
        names = tuple(cells)
        if cells and names not in layouts:
            # A row that lacks the other rows' text or chat must not give some other column as its text.
            guess = (layout is None or layout.text in cells) and not any(map(holds_chat, typical.values()))
            layouts[names] = choose_layout(
                {key: typical.get(key) for key in names}, given, where, guess=guess
            )
            _note_layout(layouts[names], names, given, name, notes)
        layout = layouts.get(names, layout)
        records = _records(cells, layout, where, notes) if cells and layout else []
        if found := [record for record in records if not record.is_empty()]:
            yield from found
        else:
            empty_rows += 1
            first_empty = first_empty or where
    if empty_rows:
        add_note(notes, f"Rows with no text were skipped: {empty_rows:,}, the first at {first_empty}.")


def _first_seen(cells: Mapping[str, object], typical: Mapping[str, object]) -> dict[str, object]:
    unseen = ((name, cell) for name, cell in cells.items() if name not in typical)
    return {name: cell for name, cell in unseen if not is_blank(cell) and cell not in ([], "[]")}


def _note_layout(
    layout: Layout, names: tuple[str, ...], given: Columns, source: str, notes: list[str] | None
) -> None:
    uses = layout.uses()
    if layout.chat and layout.text:
        del uses[layout.text]  # It serves only in rows that have no chat.
    unused = [name for name in names if name not in uses]
    slips = [name for name, use in uses.items() if use in ("pair", "target", "label", "reply")]
    if unused or set(map(plain_name, slips)) - known_names(given):
        read = ", ".join(f"{name!r} as the {use.replace('prompt', 'chat')}" for name, use in uses.items())
        left = f" Not used: {list_names(unused)}." if unused else ""
        add_note(notes, f"From {source}, read {read}.{left}")


def _named_cells(row: object, where: str) -> dict[str, object]:
    """A bare text, chat or list of ids is a row of one column. Nested fields get dotted names: `translation.en`."""
    row = _plain_value(row)
    if row is None or isinstance(row, str):
        return {"text": row}
    if isinstance(row, list | tuple) and not any(isinstance(item, str) for item in row):
        return {"messages" if any(isinstance(item, Mapping) for item in row) else "input_ids": row}
    if not isinstance(row, Mapping):
        raise ManyheadsError(
            f"{where} is of type {type(row).__name__}; each record must be a text, or named fields "
            'such as {"text": "...", "label": 1}'
        )
    flat: dict[str, object] = {}
    pending = [(str(name), cell) for name, cell in reversed(list(row.items()))]
    while pending:
        name, cell = pending.pop()
        if isinstance(cell, Mapping) and not is_turn(cell):
            pending += [(f"{name}.{inner}", value) for inner, value in reversed(list(cell.items()))]
        else:
            flat[name] = _plain_value(cell)
    return flat


def _plain_value(value: Any) -> object:
    """Tensors and numpy's arrays and numbers as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _records(
    cells: Mapping[str, object], layout: Layout, where: str, notes: list[str] | None
) -> list[Record]:
    def read(column: str | None) -> str | None:
        return None if column is None else cell_text(cells[column], column, where)

    label = cells.get(layout.label or "")
    classes = label.names if isinstance(label, ClassLabel) else None
    record = partial(Record, label=_label(read(layout.label)), classes=classes, where=where, layout=layout)
    chat = layout.chat
    if layout.input_ids:
        return [record(ids=ids, type_ids=types) for ids, types in read_token_ids(cells, layout, where)]
    if chat and _is_continuation(cells, chat):
        return [record(read(chat.prompt) or "", target=read(chat.reply))]
    if not chat and holds_chat(cells.get(layout.text or "")):  # One chat in a column of texts.
        chat = ChatColumns(layout.text, layout.target)
    if chat and (messages := read_chat(cells, chat, where, notes)):
        return [record(messages=messages, tools=read_tools(cells.get(chat.tools or ""), where))]
    return [
        record(
            read(layout.text) or "", read(layout.pair), read(layout.target), score=_score(read(layout.score))
        )
    ]


def _is_continuation(cells: Mapping[str, object], chat: ChatColumns) -> bool:
    """TRL's plain rows join as they are: "The sky is" and " blue." The space between them shows that they do."""
    prompt = cells.get(chat.prompt or "")
    reply = cells.get(chat.reply or "")
    if not isinstance(prompt, str) or not isinstance(reply, str) or holds_chat(prompt) or holds_chat(reply):
        return False
    plain = plain_name(chat.prompt) == "prompt" and chat == ChatColumns(chat.prompt, chat.reply)
    return plain and (prompt[-1:].isspace() or reply[:1].isspace())


def _label(text: str | None) -> str | None:
    number = whole_number(text or "")
    return text and text.strip() if number is None else str(number)


def _score(text: str | None) -> float | None:
    number = (text or "").strip().replace(",", ".")
    return float(number) if re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?", number) else None
