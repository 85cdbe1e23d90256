"""Spaces between a prompt and its answers that look unmeant. To a tokenizer, " Mary" and "Mary" are other words."""

from collections.abc import Sequence

from manyheads.data.answers import Continued
from manyheads.data.tokenizing import Tokenizing
from manyheads.files.text.prompts import Prompt
from manyheads.models.kinds import LANGUAGE_MODELS, Kind

_NO_SPACE = (
    "An answer follows the prompt's last word with no space, so it is scored as the end of that word, "
    "and not as ' word'"
)
_UNLIKE_SPACES = (
    "Some answers start with a space and some do not, so they differ in more than the word; "
    "give `answer` and `wrong` the same leading space"
)
_PROMPT_SPACE = (
    "A prompt ends in a space, which most tokenizers join to the next word; it is safer to move the space to the "
    "start of each answer"
)
_SPACE_MOVED = (
    "A prompt ends in a space, which was scored as the start of each answer, since it is one token with it"
)
_ANSWER_SPACE = "An answer ends in a space or a line break, which is scored as a part of it"
_MERGED = "An answer and the end of its prompt make one token when they are written together"


def spacing_remarks(
    tokenizing: Tokenizing, prompt: Prompt, texts: Sequence[str], clean: Continued
) -> list[str]:
    """`texts` are the clean prompt and any corrupted one."""
    kind = tokenizing.hooked.kind
    if kind not in LANGUAGE_MODELS:
        return []
    answers = [*prompt.answers, *prompt.wrongs]
    bare = [answer for answer in answers if answer[0].isalnum()]
    remarks = []
    # A list may well hold both spellings of a word. Then each side has one with the space.
    spaced = [any(answer[0] == " " for answer in side) for side in (prompt.answers, prompt.wrongs) if side]
    space_matters = kind == Kind.CAUSAL or any(
        tokenizing.token_ids(answer) != tokenizing.token_ids(f" {answer}") for answer in bare
    )
    if bare and space_matters and len(set(spaced)) > 1:
        remarks.append(_UNLIKE_SPACES)
    if any(answer[-1].isspace() for answer in answers):
        remarks.append(_ANSWER_SPACE)
    mask_starts_word = kind == Kind.MASKED and f" {tokenizing.tokenizer.mask_token}" in texts[0]
    if mask_starts_word and space_matters and not any(spaced):
        remarks.append(_NO_SPACE)
    if kind != Kind.CAUSAL:
        return remarks

    if texts[0].endswith(" ") and len(clean.context) < len(tokenizing.token_ids(texts[0])):
        remarks.append(_SPACE_MOVED)
    elif any(text.endswith(" ") for text in texts):
        remarks.append(_PROMPT_SPACE)
    elif any(_lacks_space(texts[0][-1], answer[0]) for answer in bare) and not all(spaced):
        remarks.append(_NO_SPACE)
    elif clean.merges:
        remarks.append(_MERGED)
    return remarks


def _lacks_space(last: str, first: str) -> bool:
    """Whether a writer would put a space between these. Numbers run on, and so do scripts from Thai onwards."""
    if max(last, first) >= "\u0e00":
        return False
    return last.isalpha() or (first.isalpha() and (last.isdigit() or last in ".,:;?!"))
