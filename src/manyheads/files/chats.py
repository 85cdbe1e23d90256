"""Conversations, brought to the `role` and `content` form that chat templates take."""

import json
from collections.abc import Mapping

from manyheads.errors import ManyheadsError
from manyheads.files.rows import cell_text, plain_name

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names, which come as `from` and `value`.


def read_messages(cell: object, where: str) -> tuple[dict[str, str], ...]:
    try:
        turns = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError) as error:
        raise ManyheadsError(f"{where}: the messages are not valid JSON ({error}); repair them") from None
    assert isinstance(turns, list | tuple)
    return tuple(_message(turn, f"{where} message {number}") for number, turn in enumerate(turns, start=1))


def _message(turn: object, where: str) -> dict[str, str]:
    fields = {plain_name(key): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    role = cell_text(fields.get("role", fields.get("from")), "role", where)
    if role is None or not fields.keys() & {"content", "value", "toolcalls"}:
        raise ManyheadsError(f'{where} lacks a role or content; write {{"role": "user", "content": "..."}}')
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content = "".join(cell_text(part.get("text"), "content", where) or "" for part in content)
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": cell_text(content, "content", where) or ""}
