"""A chat as the text that a model would see."""

from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.chats import message_text
from manyheads.files.notes import add_note
from manyheads.files.text.records import Record


def chat_text(tokenizer: Any, record: Record, notes: list[str], *, to_continue: bool = False) -> str:
    """The chat in the model's own template or, where it has none, as paragraphs.

    With `to_continue` it ends where the assistant is about to write, or is in the middle of writing.
    """
    messages = list(record.messages or ())
    template = str(tokenizer.chat_template or "")
    if record.tools and "tools" not in template:
        add_note(
            notes, "The chats' 'tools' were not used, as the model has no chat template that takes them."
        )
    if not template:
        add_note(notes, "The model has no chat template, so each chat's turns were joined by empty lines.")
        return "\n\n".join(map(message_text, messages))
    if "tool_calls" not in template and any("tool_calls" in message for message in messages):
        add_note(
            notes, "The model's chat template has no tool calls, so they were written as JSON in their turns."
        )
        messages = [{**message, "content": message_text(message)} for message in messages]
    for field in {field for message in messages for field in message} - {"role", "content", "tool_calls"}:
        if field not in template:
            add_note(
                notes, f"The messages' field {field!r} was not used, as the model's chat template ignores it."
            )
    tools = list(record.tools) if record.tools else None
    has_begun = to_continue and messages[-1]["role"] == "assistant"
    ending = {"add_generation_prompt": to_continue and not has_begun, "continue_final_message": has_begun}
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **ending)
    except Exception as error:  # A template may raise anything.
        raise ManyheadsError(
            f"{record.where}: the model's chat template refuses these messages ({error}); change them to suit it"
        ) from error
