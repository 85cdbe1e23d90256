"""The user's records, or the built-in prose, as examples that fit a model and a token budget."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Any

from manyheads.data.sampling import clipped, passages, spread_evenly, subsample
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.decoding import STANDARD_INPUT
from manyheads.files.records import Columns, Record, read_records
from manyheads.models.batch import Example
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel
from manyheads.runtime.memory import free_memory, require_memory
from manyheads.units import parse_count

# Generous against the usual 4, so that a passage fills a window and a thinned sample still fills the budget.
_CHARACTERS_PER_TOKEN = 8
# A tokenizer takes hundreds of bytes for each character that it is given, even if it is told to keep few tokens.
_MOST_CHARACTERS_PER_TOKEN = 256
_SHORTEST_CONTEXT = 8


@dataclass(frozen=True)
class DataOptions:
    """Which text to use, and how much, as the user put it."""

    data: Any = None
    columns: Columns = field(default_factory=Columns)
    tokens: int | str | None = None
    context: int | str | None = None

    def __post_init__(self) -> None:
        for flag, value in (("--tokens", self.tokens), ("--context", self.context)):
            if value is not None and parse_count(value, flag) < _SHORTEST_CONTEXT:
                raise ManyheadsError(f"{flag} must be at least {_SHORTEST_CONTEXT}, not {value}")
        if self.data is not None:
            records = read_records(self.data, self.columns)
            paths = self.data if isinstance(self.data, list | tuple) else [self.data]
            # A wrong name or column shows now, before a model loads. A pipe can be read only once.
            if all(
                isinstance(path, Path) and path != STANDARD_INPUT and not path.is_fifo() for path in paths
            ):
                next(records)


@dataclass(frozen=True)
class Corpus:
    examples: list[Example]
    held_out: list[Example]
    context: int

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))


def built_in_prose() -> list[Record]:
    text = files("manyheads.data").joinpath("prose.txt").read_text(encoding="utf-8")
    return [Record(line, running=True) for line in text.splitlines(keepends=True)]


def read_corpus(
    hooked: HookedModel, data_options: DataOptions, *, tokens: int, context: int, held_out: int = 0
) -> Corpus:
    """Examples spread evenly over the input. `tokens` and `context` are defaults for what the request leaves open.

    `held_out` more tokens are set aside, or a fifth of the input where that is less.
    """
    tokens = tokens if data_options.tokens is None else parse_count(data_options.tokens, "--tokens")
    context = min(tokens, window_length(hooked, data_options, context))
    records: Iterable[Record] = (
        built_in_prose()
        if data_options.data is None
        else read_records(data_options.data, data_options.columns)
    )
    windowed = hooked.kind in (Kind.CAUSAL, Kind.MASKED)
    if windowed:
        records = passages(records, context * _CHARACTERS_PER_TOKEN)
    else:
        records = (record for record in records if record.text.strip() or record.messages)
    records = (clipped(record, context * _MOST_CHARACTERS_PER_TOKEN) for record in records)
    budget = 4 * _CHARACTERS_PER_TOKEN * (tokens + held_out)
    sample, stride = subsample(
        records, lambda record: min(_size(record), context * _CHARACTERS_PER_TOKEN), budget
    )

    tokenizing = Tokenizing(hooked)
    if windowed:
        pool = _windows(tokenizing, sample, context, joined=stride == 1, wanted=tokens + held_out)
    else:
        pool = list(filter(None, (_example(tokenizing, record, context) for record in sample)))
    if not pool:
        raise ManyheadsError("the data holds no text of two tokens or more; give more text")

    held_out = min(held_out, sum(map(len, pool)) // 5) if len(pool) > 1 else 0
    aside = _spread(pool, held_out) if held_out else []
    seen = {tuple(example.ids) for example in aside}
    rest = [example for example in pool if tuple(example.ids) not in seen]
    if not rest:
        return Corpus(_spread(pool, tokens), [], context)
    return Corpus(_spread(rest, tokens), aside, context)


def _spread(examples: list[Example], tokens: int) -> list[Example]:
    return [examples[index] for index in spread_evenly([len(example) for example in examples], tokens)]


def window_length(hooked: HookedModel, data_options: DataOptions, default: int) -> int:
    context = (
        min(default, hooked.context)
        if data_options.context is None
        else parse_count(data_options.context, "--context")
    )
    if context > hooked.context:
        raise ManyheadsError(f"--context {context} is past this model's limit of {hooked.context} tokens")
    # Scores, their softmax and the reductions of one layer's maps are alive together.
    bytes_per_score = 6 * 4 * max(1, *(len(layer.head_ids) for layer in hooked.layers))
    fitting = 2 ** (math.isqrt(free_memory(hooked.device) // bytes_per_score // 2) or 1).bit_length() // 2
    what = f"attention over {context} tokens"
    require_memory(bytes_per_score * context**2, hooked.device, what, f"try --context {fitting}")
    return context


def _size(record: Record) -> int:
    return len(record.text) + sum(len(message["content"]) for message in record.messages or ())


def _text(tokenizing: Tokenizing, record: Record) -> str:
    if record.messages is None:
        return record.text
    if tokenizing.tokenizer.chat_template is None:
        return "\n\n".join(message["content"] for message in record.messages)
    try:
        return tokenizing.tokenizer.apply_chat_template(list(record.messages), tokenize=False)
    except Exception as error:  # a template may raise anything
        raise ManyheadsError(
            f"{record.where}: the model's chat template refuses these messages: {error}"
        ) from error


def _windows(
    tokenizing: Tokenizing, sample: list[Record], context: int, *, joined: bool, wanted: int
) -> list[Example]:
    room = context - sum(map(len, tokenizing.default_specials))

    windows = []
    whole_windows = []
    for running, group in groupby(sample, lambda record: record.running):
        texts = [
            " ".join(filter(None, (_text(tokenizing, record), record.pair, record.target)))
            for record in group
        ]
        if running and joined:
            texts = ["".join(texts)]
        for ids in map(tokenizing.token_ids, texts):
            for start in range(0, len(ids) - 1, room):
                windows.append(Example(tokenizing.with_default_specials(ids[start : start + room])))
                if not running or start + room <= len(ids):
                    whole_windows.append(windows[-1])
    # The short window at the end of a passage serves only where whole ones are too few.
    return whole_windows if sum(map(len, whole_windows)) >= wanted else windows


def _example(tokenizing: Tokenizing, record: Record, context: int) -> Example | None:
    hooked = tokenizing.hooked
    tokenizer = tokenizing.tokenizer
    text = _text(tokenizing, record)
    encoding = tokenizer(
        text.strip() if record.running else text, record.pair, truncation=True, max_length=context
    )
    ids = tokenizing.checked(encoding["input_ids"])
    if not ids:
        return None
    if hooked.kind == Kind.SEQ2SEQ and record.target:
        targets = tokenizer(text_target=record.target, truncation=True, max_length=context)["input_ids"]
        return Example(ids, None, [hooked.decoder_start_id, *targets[:-1]], tokenizing.checked(targets))
    # GLUE and its kin mark an unlabelled row with -1.
    labelled = hooked.kind == Kind.CLASSIFIER and record.label not in (None, "-1")
    label = label_number(hooked, str(record.label), record.where) if labelled else None
    return Example(ids, encoding.get("token_type_ids"), label=label)


def label_number(hooked: HookedModel, label: str, where: str) -> int:
    """A label given as the model's name for it, in any case, or as its number."""
    numbers = {str(number): number for number in hooked.labels}
    numbers |= {name.casefold(): number for number, name in hooked.labels.items()}
    number = numbers.get(label.strip().casefold())
    if number is None:
        known = ", ".join(f"{number} or {name}" for number, name in hooked.labels.items())
        raise ManyheadsError(f"{where}: the label {label!r} is not one of the model's: {known}")
    return number
