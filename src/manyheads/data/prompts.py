"""Prompts as tokens, with the two logits that each one compares."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from manyheads.data.corpus import label_number
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.prompts import Prompt
from manyheads.models.batch import Example
from manyheads.models.kinds import LANGUAGE_MODELS, Kind

_SEVERAL_TOKENS = "Answers of several tokens are compared at the first token in which they differ"
_NO_SPACE = (
    "An answer follows the prompt's last word with no space, which makes it another token than ' word'"
)
_UNEQUAL = "A corrupted prompt of another length is aligned with the clean one at both ends"
_NO_CORRUPT = "Patch effects leave out the prompts that have no corrupted form"


@dataclass(frozen=True)
class TokenizedPrompt:
    example: Example
    position: int  # of the prediction, in the decoder if there is one; a classifier has no use for it
    answer: int
    wrong: int
    corrupt: "TokenizedPrompt | None" = None


def tokenize_prompts(
    tokenizing: Tokenizing, prompts: Sequence[Prompt]
) -> tuple[list[TokenizedPrompt], list[str]]:
    """The tokenized prompts, and notes on how they were read."""
    hooked = tokenizing.hooked
    if hooked.kind not in (*LANGUAGE_MODELS, Kind.CLASSIFIER):
        raise ManyheadsError(
            f"tracing compares the logits of two tokens or labels, and {hooked.name} is a {hooked.kind}; "
            "use rank for it"
        )
    if hooked.untrained:
        raise ManyheadsError(f"tracing needs the model's predictions, but {hooked.untrained}")
    tokenized = []
    noted_rows = defaultdict(list)
    for prompt in prompts:
        answer = _answer_tokens(tokenizing, prompt, "answer")
        wrong = _answer_tokens(tokenizing, prompt, "wrong")
        shared = answer[: agreement(answer, wrong)]
        if shared in (answer, wrong):
            raise ManyheadsError(
                f"{prompt.where}: the tokens of {prompt.answer!r} and {prompt.wrong!r} never differ, since they are "
                "equal or one begins the other; change one"
            )
        compared = answer[len(shared)], wrong[len(shared)]
        example, position = _model_input(tokenizing, prompt, "prompt", shared)
        corrupt = None
        if prompt.corrupt:
            corrupt = TokenizedPrompt(*_model_input(tokenizing, prompt, "corrupt", shared), *compared)
        tokenized.append(TokenizedPrompt(example, position, *compared, corrupt))
        if max(len(answer), len(wrong)) > 1:
            noted_rows[_SEVERAL_TOKENS].append(prompt.where)
        if hooked.kind == Kind.CAUSAL and _lacks_space(tokenizing, prompt):
            noted_rows[_NO_SPACE].append(prompt.where)
        if corrupt is not None and len(corrupt.example) != len(example):
            noted_rows[_UNEQUAL].append(prompt.where)
        if corrupt is None and any(other.corrupt for other in prompts):
            noted_rows[_NO_CORRUPT].append(prompt.where)
    return tokenized, [_note(remark, *rows) for remark, rows in noted_rows.items()]


def _note(remark: str, first: str, *others: str) -> str:
    return f"{remark} ({first} and {len(others)} more)." if others else f"{remark} ({first})."


def agreement(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of tokens with which both begin."""
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _answer_tokens(tokenizing: Tokenizing, prompt: Prompt, field: str) -> list[int]:
    hooked, text = tokenizing.hooked, getattr(prompt, field)
    if hooked.kind == Kind.CLASSIFIER:
        return [label_number(hooked, text, prompt.where)]
    tokens = tokenizing.token_ids(text)
    if hooked.kind == Kind.CAUSAL:
        # Some tokenizers read a text's first word unlike the same word later on.
        start, joined = tokenizing.token_ids(prompt.prompt), tokenizing.token_ids(prompt.prompt + text)
        tokens = joined[len(start) :] if joined[: len(start)] == start else tokens
    unknown = tokenizing.tokenizer.unk_token_id
    if not tokens or (unknown in tokens and tokenizing.tokenizer.unk_token not in text):
        raise ManyheadsError(
            f"{prompt.where}: the tokenizer has no token for the {field} {text!r}; change it"
        )
    if hooked.kind == Kind.MASKED and len(tokens) > 1:
        raise ManyheadsError(
            f"{prompt.where}: the {field} {text!r} is {len(tokens)} tokens, and a mask stands for one; "
            "choose a word of one token"
        )
    return tokens


def _model_input(tokenizing: Tokenizing, prompt: Prompt, field: str, begun: list[int]) -> tuple[Example, int]:
    hooked, tokenizer = tokenizing.hooked, tokenizing.tokenizer
    ids = tokenizing.encode(getattr(prompt, field)).ids
    example, position = Example(ids), 0
    if hooked.kind == Kind.CAUSAL:
        example = Example(ids + begun)
        position = len(example) - 1
    elif hooked.kind == Kind.SEQ2SEQ:
        written = [hooked.decoder_start_id, *tokenizing.probe_specials[0], *begun]
        example = Example(ids, decoder_ids=written)
        position = len(written) - 1
    elif hooked.kind == Kind.MASKED:
        if ids.count(tokenizer.mask_token_id) != 1:
            raise ManyheadsError(
                f"{prompt.where}: the {field} must hold {tokenizer.mask_token} once, where the answer goes"
            )
        position = ids.index(tokenizer.mask_token_id)
    length = max(len(example), position + 1)
    if not ids or length > hooked.context:
        raise ManyheadsError(
            f"{prompt.where}: the {field} has {length:,} tokens, and this model takes 1 to {hooked.context:,}; "
            "change its length"
        )
    return example, position


def _lacks_space(tokenizing: Tokenizing, prompt: Prompt) -> bool:
    seam = prompt.prompt[-1] + prompt.answer[0]
    space_matters = tokenizing.token_ids(prompt.answer) != tokenizing.token_ids(f" {prompt.answer}")
    return seam.isascii() and seam.isalpha() and space_matters
