"""What a model's chat template puts around the messages, found by rendering it."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

_MARK = "\ue000"  # stands for a message. No template holds a character of the private use area


@dataclass(frozen=True)
class ChatFormat:
    """The texts that stand between the messages of a chat in which the user and the assistant take turns."""

    opening: str  # before the user's first message, where the chat has no system message
    around_system: tuple[str, str] | None  # in its place where there is one, if the template takes one
    after_user: str  # up to the assistant's answer
    after_assistant: str  # up to the user's next message
    after_last_user: str  # up to the answer that is to be written

    @property
    def default_system(self) -> str:
        """The system message that the template puts in by itself, if any."""
        before, after = self.around_system or ("", "")
        found = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", self.opening, re.DOTALL)
        return found[1] if found and self.around_system else ""


def chat_format(tokenizer: Any) -> ChatFormat | None:
    """None if the template does more than that, such as numbering the turns."""
    turns = ["user", "assistant", "user"]
    parts = _between_messages(tokenizer, turns)
    if parts is None:
        return None
    opening, after_user, after_assistant, after_last = parts
    longer = [opening, *[after_user, after_assistant] * 2, after_last]
    if _between_messages(tokenizer, [*turns[:2], *turns]) != longer:
        return None
    if _between_messages(tokenizer, ["user"]) != [opening, after_last]:
        return None
    system = _between_messages(tokenizer, ["system", *turns])
    if system and system[2:] != parts[1:]:
        return None
    return ChatFormat(
        opening, (system[0], system[1]) if system else None, after_user, after_assistant, after_last
    )


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token with which the template ends the assistant's answer."""
    parts = _between_messages(tokenizer, ["user", "assistant"], to_answer=False)
    closing = tokenizer(parts[-1], add_special_tokens=False)["input_ids"] if parts else []
    added = tokenizer.added_tokens_decoder
    return next((token for token in closing if token in added and added[token].special), None)


def _between_messages(tokenizer: Any, roles: list[str], *, to_answer: bool = True) -> list[str] | None:
    """None if the template refuses these roles, or does not show each message once and in its order."""
    messages = [{"role": role, "content": f"{_MARK}{index}{_MARK}"} for index, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=to_answer)
    except (TemplateError, ValueError, TypeError):
        return None
    parts = text.split(_MARK)
    return parts[::2] if parts[1::2] == [str(index) for index in range(len(roles))] else None
