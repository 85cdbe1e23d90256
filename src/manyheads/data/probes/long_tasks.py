"""Four tasks over a long text, in the manner of RULER (Hsieh et al. 2024). The wordings are model-written.

Only a report may use them. A fit or a calibration that had seen them would flatter it.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice

from jinja2 import TemplateError

from manyheads.data.probes.needles import coinage, shuffled
from manyheads.data.tokenizing import Tokenizing

REPLY_TOKENS = 64
_QUESTION_TOKENS = 96  # room for the question, the template's end and the start of the reply
_ASKED_KEYS = 4
_VALUES = 4
_CHAIN = 5
_COMMON_WORDS = 10
_COMMON_REPEATS, _RARE_REPEATS = 30, 3
_PLACEHOLDER = "\ue000"


@dataclass(frozen=True)
class Question:
    ids: list[int]  # to the end of the chat template, and the reply's first words
    expected: list[str]

    def scores(self, reply: str) -> list[float]:
        return [float(text.lower() in reply.lower()) for text in self.expected]


@dataclass(frozen=True)
class TaskSample:
    text: list[int]
    questions: list[Question]  # each follows the text by itself


@dataclass(frozen=True)
class _Material:
    tokenizing: Tokenizing
    prose: Iterator[int]
    room: int  # in tokens
    rng: random.Random

    def amid_prose(self, sentences: Sequence[str]) -> list[int]:
        """In their order, each somewhere in its own share of the text."""
        parts = [self.tokenizing.token_ids(f"\n{sentence}\n") for sentence in sentences]
        share = max(0, self.room - sum(map(len, parts))) // len(parts)
        ids: list[int] = []
        for part in parts:
            before = self.rng.randint(0, share)
            ids += [*islice(self.prose, before), *part, *islice(self.prose, share - before)]
        return ids

    def number(self) -> str:
        return str(self.rng.randrange(10**6, 10**7))


# A text, and its questions: each with the words that begin the reply, and the strings that the reply should hold.
_Made = tuple[list[int], list[tuple[str, str, list[str]]]]


def _many_keys(material: _Material) -> _Made:
    ids: list[int] = []
    numbers: dict[str, str] = {}
    while True:
        key, number = coinage(material.rng), material.number()
        line = material.tokenizing.token_ids(f"The number for {key} is {number}.\n")
        if numbers and len(ids) + len(line) > material.room:
            break
        if key not in numbers:
            numbers[key] = number
            ids += line
    keys = list(numbers)
    asked = [
        keys[int((part + material.rng.random()) * len(keys) / _ASKED_KEYS)] for part in range(_ASKED_KEYS)
    ]
    return ids, [
        (f"What is the number for {key}?", f"The number for {key} is", [numbers[key]]) for key in asked
    ]


def _many_values(material: _Material) -> _Made:
    key, numbers = coinage(material.rng), [material.number() for _ in range(_VALUES)]
    ids = material.amid_prose([f"One number for {key} is {number}." for number in numbers])
    question = f"The text gives four numbers for {key}. What are they?"
    return ids, [(question, f"The four numbers for {key} are", numbers)]


def _tracking(material: _Material) -> _Made:
    names, value = [coinage(material.rng).upper() for _ in range(_CHAIN)], material.number()
    ids = material.amid_prose(
        [f"Let {name} = {given}." for name, given in zip(names, [value, *names], strict=False)]
    )
    question = f"Five variables in the text end up with the value {value}. Which are they?"
    return ids, [(question, f"The five variables that equal {value} are", names)]


def _common_words(material: _Material) -> _Made:
    tokenizing, rng = material.tokenizing, material.rng
    pieces = tokenizing.tokenizer.convert_ids_to_tokens(tokenizing.ordinary_ids)
    known = [piece[1:] for piece in pieces if re.fullmatch("[Ġ▁][a-z]{5,}", piece or "")]
    entries = max(4 * _COMMON_WORDS, material.room // 4)  # more than can fit
    words = list(dict.fromkeys(chain(shuffled(known, rng), (coinage(rng) for _ in range(entries)))))
    common, others = words[:_COMMON_WORDS], words[_COMMON_WORDS:]
    while True:
        # A short list has fewer repeats of both kinds, so that a third of it is still rare words.
        repeats = max(2, min(_COMMON_REPEATS, 2 * entries // (3 * _COMMON_WORDS)))
        rare = [word for word in others for _ in range(max(1, _RARE_REPEATS * repeats // _COMMON_REPEATS))]
        listed = shuffled([*common * repeats, *rare][:entries], rng)
        ids = tokenizing.token_ids("".join(f"{number}. {word}\n" for number, word in enumerate(listed, 1)))
        if len(ids) <= material.room:
            break
        entries = min(entries - 1, entries * material.room // len(ids))
    question = "Ten words come far more often in this list than the others. Which are they?"
    return ids, [(question, "The ten most common words are", common)]


TASKS: dict[str, Callable[[_Material], _Made]] = {
    "many_keys": _many_keys,
    "many_values": _many_values,
    "tracking": _tracking,
    "common_words": _common_words,
}


def task_sample(
    tokenizing: Tokenizing, task: str, prose: Sequence[int], length: int, seed: str
) -> TaskSample:
    """A sample that has about `length` tokens once it is answered, and never more."""
    rng = random.Random(f"{task} {length} {seed}")
    opening, closing = _frame(tokenizing)
    start = rng.randrange(len(prose))
    room = length - len(opening) - _QUESTION_TOKENS - REPLY_TOKENS
    text, asked = TASKS[task](_Material(tokenizing, cycle([*prose[start:], *prose[:start]]), room, rng))
    questions = [
        Question(tokenizing.token_ids(f"\n\n{question}{closing}{reply}"), expected)
        for question, reply, expected in asked
    ]
    return TaskSample([*opening, *text], questions)


def _frame(tokenizing: Tokenizing) -> tuple[list[int], str]:
    """The tokens before a user's message, and the text between that and the reply."""
    if tokenizing.tokenizer.chat_template:
        with suppress(TemplateError):  # it wants another kind of chat
            chat = tokenizing.tokenizer.apply_chat_template(
                [{"role": "user", "content": _PLACEHOLDER}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
            opening, _, closing = chat.partition(_PLACEHOLDER)
            return tokenizing.token_ids(opening), closing
    return tokenizing.default_specials[0], "\n"
