"""A prompt's text, and the tokens that its marks name."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.text.prompts import Chat, Mark, Prompt

# A letter or digit of a script that puts spaces between its words, which those from Thai onwards do not.
_WORD_CHARACTER = r"[^\W_\u0e00-\u1dff\u2000-\U0010ffff]"


def prompt_text(tokenizer: Any, form: str | Chat, where: str) -> str:
    """A chat ends where the assistant is about to write, or is in the middle of writing."""
    if isinstance(form, str):
        return form
    if tokenizer.chat_template is None:
        raise ManyheadsError(
            f"{where} is a chat, and the model has no chat template; write it as a text in 'prompt'"
        )
    begun = form[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            list(form), tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
        )
    except Exception as error:  # a template may raise anything
        raise ManyheadsError(f"{where}: the model's chat template refuses these messages: {error}") from error


def marked_positions(
    tokenizer: Any, prompt: Prompt, ids: Sequence[int], context: Sequence[int] | None = None
) -> dict[str, int]:
    """Where among `ids` each of the prompt's marks lies. A word of several tokens is marked on its last.

    `ids` hold the prompt's tokens, with any padding and special tokens round them. `context` is the part of those
    tokens that they hold, where the last ones went to the answer.
    """
    if not prompt.marks:
        return {}
    text = prompt_text(tokenizer, prompt.prompt, prompt.where)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoding:
        raise ManyheadsError("marks need a fast tokenizer, which knows the characters of each token")
    own = list(encoding["input_ids"] if context is None else context)
    first = _start_of(own, ids, prompt.where)
    positions = {}
    for mark in prompt.marks:
        end = _end_of_word(mark, prompt, text)
        covering = [
            index for index, span in enumerate(encoding["offset_mapping"]) if span[0] < end <= span[1]
        ]
        if not covering or covering[-1] >= len(own):
            raise ManyheadsError(
                f"{prompt.where}: the mark {mark.name!r} names {mark.word!r}, which has no token of its own in "
                "the prompt; mark another word"
            )
        positions[mark.name] = first + covering[-1]
    return positions


def last_position(tokenizer: Any, prompt: Prompt, ids: Sequence[int]) -> int:
    """Where among `ids` the prompt ends, with any special token that the tokenizer closes it with."""
    text = prompt_text(tokenizer, prompt.prompt, prompt.where)
    own, whole = (
        tokenizer(text, add_special_tokens=added, verbose=False)["input_ids"] for added in (False, True)
    )
    closing = whole[_start_of(own, whole, prompt.where) + len(own) :]
    end = _start_of(own, ids, prompt.where) + len(own)
    return end - 1 + (len(closing) if list(ids[end : end + len(closing)]) == closing else 0)


def _start_of(own: list[int], ids: Sequence[int], where: str) -> int:
    """Where a prompt's own tokens begin among `ids`."""
    for start in range(len(ids) - len(own) + 1):
        if list(ids[start : start + len(own)]) == own:
            return start
    raise ManyheadsError(
        f"{where} is not in its row of the batch; tokenize the same prompts in the same order, and cut none"
    )


def _end_of_word(mark: Mark, prompt: Prompt, text: str) -> int:
    """Only whole words count, so that Ann is not found in Anna."""
    before = f"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, mark.word[0]) else ""
    after = f"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, mark.word[-1]) else ""
    word = re.compile(before + re.escape(mark.word) + after)
    ends = [match.end() for span in _written_spans(prompt, text) for match in word.finditer(text, *span)]
    if abs(mark.occurrence) > len(ends):
        raise ManyheadsError(
            f"{prompt.where}: the mark {mark.name!r} names occurrence {mark.occurrence} of the word {mark.word!r}, "
            f"and the prompt has {len(ends) or 'none'}; write the whole word, in the prompt's case"
        )
    return ends[mark.occurrence - 1 if mark.occurrence > 0 else mark.occurrence]


def _written_spans(prompt: Prompt, text: str) -> Iterator[tuple[int, int]]:
    """The parts of the text that the user wrote, without what a chat template adds."""
    if isinstance(prompt.prompt, str):
        yield 0, len(text)
        return
    # From the end, since a template's own system prompt comes first and may hold the same words.
    spans = []
    end = len(text)
    for message in reversed(prompt.prompt):
        content = str(message.get("content") or "").strip()
        if (start := text.rfind(content, 0, end)) >= 0:
            spans.append((start, start + len(content)))
            end = start
    yield from reversed(spans)
