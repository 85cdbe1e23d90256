"""Prompts as tokens, with the answers that each one compares, and notes on whatever looks unmeant."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from manyheads.data.answers import Continued, Tokens, agreement, continued, log_probability
from manyheads.data.labels import find_label
from manyheads.data.marks import marked_positions, prompt_text
from manyheads.data.spacing import spacing_remarks
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.text.prompts import END, Prompt
from manyheads.models.batch import Example
from manyheads.models.kinds import LANGUAGE_MODELS, Kind

_SEVERAL_TOKENS = "An answer of several tokens counts by the probability of all of them"
_MIXED_LISTS = "Since other rows have lists of answers, a row with one answer is measured in probability too"
_MIXED_WRONGS = "A row with no `wrong` is measured by its answer alone, so the means mix two metrics"
_NESTED = "One answer in the lists begins another, so the probability of the longer is counted twice"
_SAME = "A corrupted prompt has the same tokens as the clean one, so patching it changes nothing"
_UNEQUAL = "A corrupted prompt of another length is aligned with the clean one at both ends"
_NO_CORRUPT = "Patch effects leave out the prompts that have no corrupted form"

# Whole numbers are taken for token ids if, over a few rows, the tokens with those ids are this much likelier.
_ID_LEAD = math.log(1000)
_ID_ROWS = 4

# One token or label; or alternatives, each a run of tokens. There are none where the row gives none.
Answer = int | tuple[Tokens, ...]


@dataclass(frozen=True)
class TokenizedPrompt:
    example: Example
    position: int  # of the prediction, in the decoder if there is one; a classifier has no use for it
    answer: Answer
    wrong: Answer
    corrupt: "TokenizedPrompt | None" = None
    in_probability: bool = False  # its answers are summed probabilities, and not logits or log-probabilities
    row: Any = None  # as the user gave it
    marks: dict[str, int] = field(default_factory=dict)  # the position of each, and of END

    @property
    def answers(self) -> tuple[Tokens, ...]:
        return ((self.answer,),) if isinstance(self.answer, int) else self.answer

    @property
    def wrongs(self) -> tuple[Tokens, ...]:
        return ((self.wrong,),) if isinstance(self.wrong, int) else self.wrong

    @property
    def shared_prefix(self) -> int:
        """The tokens before the first difference from the corrupted prompt. The last token never counts."""
        clean, corrupt = self.example, (self.corrupt or self).example
        return min(agreement(clean.ids, corrupt.ids), len(clean) - 1, len(corrupt) - 1)

    def counterparts(self, positions: Iterable[int]) -> list[int]:
        """The positions that stand for these in the corrupted prompt, also in an answer that follows.

        Positions are matched from the start while the two prompts agree, and then from the end.
        """
        shared = self.shared_prefix
        longer_by = len((self.corrupt or self).example) - len(self.example)
        return [
            position if position < shared else max(position + longer_by, shared) for position in positions
        ]

    def swapped(self) -> "TokenizedPrompt":
        """The corrupted prompt, with the clean one as its corruption."""
        assert self.corrupt is not None
        return replace(self.corrupt, corrupt=replace(self, corrupt=None))


def tokenize_prompts(
    tokenizing: Tokenizing, prompts: Sequence[Prompt]
) -> tuple[list[TokenizedPrompt], list[str]]:
    """The tokenized prompts, and notes on how they were read."""
    _require_logits(tokenizing, with_answers=bool(prompts[0].answers))
    any_lists = any(map(_has_lists, prompts))
    any_corrupt = any(prompt.corrupt for prompt in prompts)
    any_wrongs = any(prompt.wrongs for prompt in prompts)
    refuse_token_ids(tokenizing, prompts)
    tokenized = []
    noted_rows = defaultdict(list)
    for prompt in prompts:
        remarks: list[str] = []
        tokenized.append(_tokenize(tokenizing, prompt, any_lists, remarks))
        if any_lists and not _has_lists(prompt):
            remarks.append(_MIXED_LISTS)
        if any_wrongs and not prompt.wrongs:
            remarks.append(_MIXED_WRONGS)
        if any_corrupt and not prompt.corrupt:
            remarks.append(_NO_CORRUPT)
        for remark in remarks:
            noted_rows[remark].append(prompt.where)
    reading_notes = dict.fromkeys(note for prompt in prompts for note in prompt.notes)
    return tokenized, [*reading_notes, *(_note(remark, *rows) for remark, rows in noted_rows.items())]


def _has_lists(prompt: Prompt) -> bool:
    return any(side and isinstance(side, tuple) for side in (prompt.answer, prompt.wrong))


def _note(remark: str, first: str, *others: str) -> str:
    return f"{remark} ({first} and {len(others)} more)." if others else f"{remark} ({first})."


def _require_logits(tokenizing: Tokenizing, with_answers: bool) -> None:
    hooked = tokenizing.hooked
    gives_one_row = hooked.kind in (Kind.MULTI_LABEL, Kind.REGRESSOR)
    if hooked.kind not in (*LANGUAGE_MODELS, Kind.CLASSIFIER) and (with_answers or not gives_one_row):
        advice = (
            "pass metric= in Python" if gives_one_row else "use inspect, without prompts, to see its heads"
        )
        raise ManyheadsError(
            f"tracing compares the logits of two tokens or labels, and {hooked.name} is a {hooked.kind}; {advice}"
        )
    if hooked.untrained:
        raise ManyheadsError(f"tracing needs the model's predictions, but {hooked.untrained}")


def refuse_token_ids(tokenizing: Tokenizing, prompts: Sequence[Prompt]) -> None:
    """A number may be the answer, or the id of the answer's token. The model can tell which it expects."""
    hooked = tokenizing.hooked

    def could_be_id(text: str) -> bool:
        return bool(re.fullmatch("[1-9][0-9]{0,8}", text)) and int(text) < len(tokenizing.tokenizer)

    numeric = [row for row in prompts if row.answers and all(map(could_be_id, row.answers + row.wrongs))]
    if hooked.kind not in LANGUAGE_MODELS or not numeric:
        return
    leads = []
    for prompt in numeric[:_ID_ROWS]:
        number = prompt.answers[0]
        text = prompt_text(tokenizing.tokenizer, prompt.prompt, prompt.where)
        read = Continued(tokenizing.token_ids(text), [tuple(tokenizing.token_ids(number))])
        example, position = _model_input(tokenizing, prompt, "prompt", read, ())
        # A writer may have left the space before a number out, and so both spellings count.
        spellings = [tokenizing.token_ids(spelling) for spelling in (number, f" {number}")]
        as_text = max(log_probability(hooked, example, position, tokens) for tokens in spellings)
        leads.append(log_probability(hooked, example, position, [int(number)]) - as_text)
    if sum(leads) / len(leads) > _ID_LEAD:
        number = numeric[0].answers[0]
        raise ManyheadsError(
            f"{numeric[0].where}: the answers look like token ids, since the model expects the token with the id "
            f"{number} far more than that number; write each answer as its text, here "
            f"{tokenizing.tokenizer.decode([int(number)])!r}"
        )


def _tokenize(
    tokenizing: Tokenizing, prompt: Prompt, in_probability: bool, remarks: list[str]
) -> TokenizedPrompt:
    tokenizer = tokenizing.tokenizer
    texts = [prompt_text(tokenizer, form, prompt.where) for form in (prompt.prompt, prompt.corrupt) if form]
    read = _with_answers(tokenizing, prompt, texts)
    endings = read[0].endings
    _check_answers(tokenizing, prompt, endings)
    remarks += spacing_remarks(tokenizing, prompt, texts, read[0])

    answers = tuple(dict.fromkeys(endings[: len(prompt.answers)]))
    wrongs = tuple(dict.fromkeys(endings[len(prompt.answers) :]))
    if wrongs and any(len(ending) > 1 for ending in endings):
        remarks.append(_SEVERAL_TOKENS)
    beginnings = {ending[:length] for ending in endings for length in range(1, len(ending))}
    if beginnings & set(endings):
        remarks.append(_NESTED)
    answer: Answer = answers
    wrong: Answer = wrongs
    shared: Tokens = ()
    if wrongs and not in_probability:
        # The tokens that both begin with cancel, so they join the prompt.
        shared = answers[0][: agreement(answers[0], wrongs[0])]
        if shared in (answers[0], wrongs[0]):
            raise ManyheadsError(
                f"{prompt.where}: the tokens of {prompt.answer!r} and {prompt.wrong!r} never differ, since "
                "one begins the other; end both with the text that follows, such as a full stop"
            )
        answer, wrong = (_simplest(tokens[len(shared) :]) for tokens in (answers[0], wrongs[0]))

    forms = []
    for name, text in zip(("prompt", "corrupt"), read, strict=False):
        example, position = _model_input(tokenizing, prompt, name, text, shared)
        forms.append(TokenizedPrompt(example, position, answer, wrong, None, in_probability, prompt.row))
    ids = forms[0].example.ids
    marks = marked_positions(tokenizer, prompt, ids, read[0].context) | {END: len(ids) - 1}
    clean = replace(forms[0], marks=marks)
    if len(forms) == 1:
        return clean
    corrupt = forms[1]
    if len(corrupt.example) != len(clean.example):
        remarks.append(_UNEQUAL)
    if corrupt.example == clean.example:
        remarks.append(_SAME)
    return replace(clean, corrupt=corrupt)


def _simplest(tokens: Tokens) -> Answer:
    return tokens[0] if len(tokens) == 1 else (tokens,)


def _with_answers(tokenizing: Tokenizing, prompt: Prompt, texts: Sequence[str]) -> list[Continued]:
    """The clean text and any corrupted one. Both are scored on the clean one's answer tokens."""
    hooked = tokenizing.hooked
    answers = [*prompt.answers, *prompt.wrongs]
    if hooked.kind != Kind.CAUSAL:
        endings: list[Tokens]
        if hooked.kind == Kind.CLASSIFIER:
            endings = [(find_label(hooked.labels, answer, prompt.where),) for answer in answers]
        else:
            endings = [tuple(tokenizing.token_ids(answer)) for answer in answers]
        return [Continued(tokenizing.token_ids(text), endings) for text in texts]
    read = [continued(tokenizing, text, answers, may_shorten=True) for text in texts]
    if read[0].endings == read[-1].endings:
        return read
    if texts[0].endswith(" ") != texts[1].endswith(" "):
        raise ManyheadsError(
            f"{prompt.where}: only one of the prompt and the corrupt ends in a space, so the answers would be other "
            "tokens after each; delete the space, and start each answer with one"
        )
    return [continued(tokenizing, text, answers, may_shorten=False) for text in texts]


def _check_answers(tokenizing: Tokenizing, prompt: Prompt, endings: Sequence[Tokens]) -> None:
    tokenizer, kind = tokenizing.tokenizer, tokenizing.hooked.kind
    for text, tokens in zip([*prompt.answers, *prompt.wrongs], endings, strict=True):
        unknown = (
            kind in LANGUAGE_MODELS and tokenizer.unk_token_id in tokens and tokenizer.unk_token not in text
        )
        if unknown or not tokens:
            raise ManyheadsError(f"{prompt.where}: the tokenizer has no token for {text!r}; change it")
        if kind == Kind.MASKED and len(tokens) > 1:
            raise ManyheadsError(
                f"{prompt.where}: {text!r} is {len(tokens)} tokens, and a mask stands for one; "
                "choose a word of one token"
            )
    for text, tokens in zip(prompt.answers, endings, strict=False):
        if tokens in endings[len(prompt.answers) :]:
            raise ManyheadsError(
                f"{prompt.where}: {text!r} has the same tokens as a wrong answer; change one"
            )


def _model_input(
    tokenizing: Tokenizing, prompt: Prompt, name: str, text: Continued, begun: Tokens
) -> tuple[Example, int]:
    hooked, tokenizer = tokenizing.hooked, tokenizing.tokenizer
    # A chat template writes its own special tokens.
    ids = tokenizing.with_probe_specials(text.context) if isinstance(prompt.prompt, str) else text.context
    example = Example(ids, tokenizing.segments(ids))
    position = 0
    if hooked.kind == Kind.CAUSAL:
        example = Example([*ids, *begun])
        position = len(example) - 1
    elif hooked.kind == Kind.SEQ2SEQ:
        written = [hooked.decoder_start_id, *tokenizing.probe_specials[0], *begun]
        example = Example(ids, decoder_ids=written)
        position = len(written) - 1
    elif hooked.kind == Kind.MASKED:
        if ids.count(tokenizer.mask_token_id) != 1:
            raise ManyheadsError(
                f"{prompt.where}: the {name} must hold {tokenizer.mask_token} once, where the answer goes"
            )
        position = ids.index(tokenizer.mask_token_id)
    longest_answer = max(map(len, text.endings), default=1) - len(begun)
    length = max(len(example), position + longest_answer)
    if not ids or length > hooked.context:
        raise ManyheadsError(
            f"{prompt.where}: the {name} has {length:,} tokens, and this model takes 1 to {hooked.context:,}; "
            "change its length"
        )
    return example, position
