"""Conversations, brought to the `role` and `content` form that chat templates take."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import cell_text, is_blank, parse_literal, plain_name

Message = dict[str, Any]
"""A `role` and a `content` that are text, and whatever else the turn had, such as `tool_calls`."""

# ShareGPT's names for the roles, which it gives as `from`, with the content as `value`.
_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
}
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["']\w+["']\s*:""")
_WRITTEN_ROLE = re.compile(r"""["'](role|from)["']\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class ChatColumns:
    """The columns that together hold one conversation, as in TRL's, Alpaca's and ShareGPT's rows."""

    prompt: str | None = None
    reply: str | None = None
    input: str | None = None
    system: str | None = None
    history: str | None = None
    tools: str | None = None


def is_turn(item: object) -> bool:
    if not isinstance(item, Mapping):
        return False
    names = set(map(plain_name, item))
    return {"from", "value"} <= names or ("role" in names and bool(names & {"content", "toolcalls"}))


def holds_chat(cell: object) -> bool:
    """Whether this is a list of turns, or one written as JSON or Python, as in a CSV file."""
    if isinstance(cell, str):
        return bool(_WRITTEN_CHAT.match(cell) and _WRITTEN_ROLE.search(cell))
    return isinstance(cell, list | tuple) and any(map(is_turn, cell[:1]))


def read_messages(cell: object, where: str, notes: list[str] | None = None) -> tuple[Message, ...]:
    turns = _as_list(cell, "the messages", where)
    return tuple(_message(turn, f"{where} message {number}", notes) for number, turn in enumerate(turns, 1))


def read_chat(
    cells: Mapping[str, object], columns: ChatColumns, where: str, notes: list[str] | None
) -> tuple[Message, ...]:
    """A row's turns in order: the system prompt, the history, the prompt and the reply."""

    def turns(column: str | None, role: str) -> list[Message]:
        if column is None or is_blank(cells[column]):
            return []
        cell = [cells[column]] if is_turn(cells[column]) else cells[column]
        # Among plain texts, "[]" is a text too, as the answer to a question about code may be.
        no_turns = cell == "[]" and (columns.reply is None or any(map(holds_chat, cells.values())))
        if holds_chat(cell) or isinstance(cell, list | tuple) or no_turns:
            return list(read_messages(cell, where, notes))
        return [{"role": role, "content": cell_text(cell, column, where)}]

    prompt = turns(columns.prompt, "user")
    given = turns(columns.input, "user")
    if prompt and given:
        prompt[-1]["content"] += "\n\n" + given[0]["content"]
    prompt = prompt or given
    reply = turns(columns.reply, "assistant")
    # In many preference sets `chosen` is the whole conversation, and the prompt repeats its start.
    repeated = [turn["content"].strip() for turn in reply[:-1]]
    if all(turn["content"].strip() in repeated for turn in prompt):
        prompt = []
    chat = [*prompt, *reply]
    if not chat:
        return ()
    history = [] if columns.history is None else _history(cells[columns.history], where, notes)
    system = [] if chat[0]["role"] == "system" else turns(columns.system, "system")
    return (*system, *history, *chat)


def read_tools(cell: object, where: str) -> tuple[Any, ...] | None:
    """The schemas of the tools that a chat may call."""
    return None if is_blank(cell) else tuple(_as_list(cell, "the tools", where)) or None


def message_text(message: Message) -> str:
    """A turn as plain text, for where no chat template renders its tool calls."""
    calls = [
        json.dumps(call.get("function", call), ensure_ascii=False, default=str)
        for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [message["content"], *calls]))


def _history(cell: object, where: str, notes: list[str] | None) -> list[Message]:
    """Alpaca's earlier exchanges are pairs of a question and its answer."""
    turns = []
    for item in [] if is_blank(cell) else _as_list(cell, "the history", where):
        if isinstance(item, list | tuple) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return list(read_messages(turns, where, notes))


def _message(turn: object, where: str, notes: list[str] | None) -> Message:
    if not isinstance(turn, Mapping) or not is_turn(turn):
        raise ManyheadsError(f'{where} lacks a role or content; write {{"role": "user", "content": "..."}}')
    # Arrow gives every turn every key, with null where the turn had none.
    fields = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    role = cell_text(fields.pop("role", fields.pop("from", None)), "role", where)
    if role is None:
        raise ManyheadsError(f"{where} lacks a role; give it one, such as user or assistant")
    role = unicodedata.normalize("NFKC", role).strip().rstrip(".:").lower()
    content = fields.pop("content", fields.pop("value", None))
    calls = _as_list(fields.pop("tool_calls", []), "the tool calls", where)
    message = {"role": _ROLES.get(role, role), "content": _content(content, where, notes), **fields}
    if calls:
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    return message


def _content(content: object, where: str, notes: list[str] | None) -> str:
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            if part.get("text") is None:
                add_note(
                    notes,
                    f"Parts of messages of the type {part.get('type')!r} are not text, and were not used.",
                )
            part = part.get("text")
        # A part that is only white space still separates its neighbours.
        texts.append(cell_text(part, "content", where) or (part if isinstance(part, str) else ""))
    return "".join(texts)


def _tool_call(call: object, where: str) -> dict[str, Any]:
    """OpenAI's format writes the arguments as JSON in a string, and chat templates take an object."""
    if not isinstance(call, Mapping):
        raise ManyheadsError(f"{where}: a tool call must be an object, with a function's name and arguments")
    function = call.get("function")
    if isinstance(function, Mapping) and isinstance(function.get("arguments"), str):
        arguments = parse_literal(function["arguments"])
        if arguments is not None:
            return {**call, "function": {**function, "arguments": arguments}}
    return dict(call)


def _as_list(cell: object, what: str, where: str) -> list[Any]:
    items = parse_literal(cell) if isinstance(cell, str) else cell
    if not isinstance(items, list | tuple):
        raise ManyheadsError(f"{where}: {what} cannot be read as a list, in JSON or Python; repair the cell")
    return list(items)
