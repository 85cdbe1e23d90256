"""The user's records, or the built-in prose, as examples that fit a model and a token budget."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from manyheads.compute.memory import free_memory, require_memory
from manyheads.data.chats import chat_text
from manyheads.data.labels import find_label, match_classes
from manyheads.data.media import read_media
from manyheads.data.prose import built_in_prose
from manyheads.data.sampling import clipped, passages, spread_evenly, subsample
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.chats import message_text
from manyheads.files.media import holds_media
from manyheads.files.notes import add_note
from manyheads.files.text.decoding import STANDARD_INPUT, check_encoding
from manyheads.files.text.records import Columns, Record, read_records
from manyheads.models.batch import Example, Rating
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.units import parse_count

# Generous against the usual 4, so that a passage fills a window and a thinned sample still fills the budget.
_CHARACTERS_PER_TOKEN = 8
# A tokenizer takes hundreds of bytes for each character that it is given, even if it is told to keep few tokens.
_MOST_CHARACTERS_PER_TOKEN = 256
_SHORTEST_CONTEXT = 8
_RECORDS_AT_ONCE = 32
_READ_IN_WINDOWS = (Kind.CAUSAL, Kind.MASKED)
_RATED = (Kind.EMBEDDING, Kind.REGRESSOR)
_TOO_LITTLE_TEXT = "the data holds no text of two tokens or more; give more text"
# GLUE and its kin mark an unlabelled row with -1.
_NO_LABEL = (None, "-1")


@dataclass(frozen=True)
class DataOptions:
    """Which text to use, and how much, as the user put it."""

    data: Any = None
    columns: Columns = field(default_factory=Columns)
    tokens: int | str | None = None
    context: int | str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        for flag, value in (("--tokens", self.tokens), ("--context", self.context)):
            if value is not None and parse_count(value, flag) < _SHORTEST_CONTEXT:
                raise ManyheadsError(f"{flag} must be at least {_SHORTEST_CONTEXT}, not {value}")
        if self.data is not None:
            records = read_records(self.data, self.columns, encoding=self.encoding)
            paths = self.data if isinstance(self.data, list | tuple) else [self.data]
            # A wrong name or column shows now, before a model loads. A pipe can be read only once.
            if all(
                isinstance(path, Path)
                and path != STANDARD_INPUT
                and not path.is_fifo()
                and not holds_media(path)
                for path in paths
            ):
                next(records)


@dataclass(frozen=True)
class Corpus:
    examples: list[Example]
    held_out: list[Example]
    context: int
    notes: list[str] = field(default_factory=list)
    """How the data was read and what of it went unused, for the notes of a result."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))


def read_corpus(
    hooked: HookedModel, data_options: DataOptions, *, tokens: int, context: int, held_out: int = 0
) -> Corpus:
    """Examples spread evenly over the input. `tokens` and `context` are defaults for what the request leaves open.

    `held_out` more tokens are set aside, or a fifth of the input where that is less.
    """
    if hooked.medium != Medium.TEXT:
        return _media_corpus(hooked, data_options, tokens, held_out)
    tokens = tokens if data_options.tokens is None else parse_count(data_options.tokens, "--tokens")
    context = min(tokens, window_length(hooked, data_options, context))
    notes: list[str] = []
    records = _records(hooked, data_options, context, notes)
    budget = 4 * _CHARACTERS_PER_TOKEN * (tokens + held_out)
    sample, stride = subsample(
        records, lambda record: min(_size(record), context * _CHARACTERS_PER_TOKEN), budget
    )

    pool = _examples(Tokenizing(hooked), sample, context, notes, joined=stride == 1, wanted=tokens + held_out)
    if not pool:
        raise ManyheadsError(_TOO_LITTLE_TEXT)

    held_out = min(held_out, sum(map(len, pool)) // 5) if len(pool) > 1 else 0
    aside = _spread(pool, held_out) if held_out else []
    seen = {tuple(example.ids) for example in aside}
    rest = [example for example in pool if tuple(example.ids) not in seen]
    if not rest:
        return Corpus(_spread(pool, tokens), [], context, notes)
    return Corpus(_spread(rest, tokens), aside, context, notes)


def _media_corpus(hooked: HookedModel, data_options: DataOptions, tokens: int, held_out: int) -> Corpus:
    notes: list[str] = []
    if data_options.columns != Columns() or data_options.context is not None:
        notes.append(f"Columns and --context are settings for text, and this model reads {hooked.medium}.")
    positions = None if data_options.tokens is None else parse_count(data_options.tokens, "--tokens")
    examples, aside = read_media(
        hooked,
        data_options.data,
        data_options.encoding,
        notes,
        positions=positions,
        tokens=tokens,
        held_out=held_out,
    )
    return Corpus(examples, aside, len(examples[0]), notes)


def stream_corpus(
    hooked: HookedModel, data_options: DataOptions, notes: list[str], *, context: int
) -> Iterator[list[Example]]:
    """All of the input in order, a few dozen records at a time. `notes` is complete once it has been read."""
    context = window_length(hooked, data_options, context)
    tokenizing = Tokenizing(hooked)
    records = _records(hooked, data_options, context, notes)
    found = False
    while part := list(islice(records, _RECORDS_AT_ONCE)):
        examples = _examples(tokenizing, part, context, notes, joined=True, wanted=sys.maxsize)
        if examples:
            found = True
            yield examples
    if not found:
        raise ManyheadsError(_TOO_LITTLE_TEXT)


def _records(
    hooked: HookedModel, data_options: DataOptions, context: int, notes: list[str]
) -> Iterator[Record]:
    """The input in pieces of a size that is cheap to tokenize."""
    records: Iterable[Record]
    if data_options.data is not None:
        records = read_records(
            data_options.data, data_options.columns, encoding=data_options.encoding, notes=notes
        )
    else:
        records = built_in_prose()
        if data_options.columns != Columns():
            add_note(notes, "The columns that were named were not used, as no --data was given.")
    if hooked.kind in _READ_IN_WINDOWS:
        records = passages(records, context * _CHARACTERS_PER_TOKEN)
    else:
        records = (record for record in records if not record.is_empty())
    return (clipped(record, context * _MOST_CHARACTERS_PER_TOKEN) for record in records)


def _examples(
    tokenizing: Tokenizing,
    records: list[Record],
    context: int,
    notes: list[str],
    *,
    joined: bool,
    wanted: int,
) -> list[Example]:
    """`joined` says that the passages follow one another in the input. `wanted` is the number of tokens sought."""
    _note_unused_columns(tokenizing.hooked.kind, records, notes)
    if tokenizing.hooked.kind in _READ_IN_WINDOWS:
        return _windows(tokenizing, records, context, notes, joined=joined, wanted=wanted)
    if tokenizing.hooked.pooling:
        return [each for record in records for each in _embedded_texts(tokenizing, record, context, notes)]
    return list(filter(None, (_example(tokenizing, record, context, notes) for record in records)))


def _spread(examples: list[Example], tokens: int) -> list[Example]:
    """The two texts of a rated pair stay together."""
    runs = groupby(examples, lambda example: example.rating or id(example))
    rows = [list(row) for _, row in runs]
    chosen = spread_evenly([sum(map(len, row)) for row in rows], tokens)
    return [example for index in chosen for example in rows[index]]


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
    chat = sum(len(message_text(message)) for message in record.messages or ())
    return len(record.text) + chat + len(record.ids or ())


def _note_unused_columns(kind: Kind, sample: list[Record], notes: list[str]) -> None:
    """Columns that were read, and that this kind of model has no use for."""
    for layout in dict.fromkeys(record.layout for record in sample):
        unused = [
            layout.label if kind != Kind.CLASSIFIER else None,
            layout.target if kind not in LANGUAGE_MODELS else None,
            layout.score if kind not in _RATED else None,
        ]
        for column in filter(None, unused):
            add_note(notes, f"The column {column!r} was not used, as the model is a {kind}.")
    unlabelled = any(record.layout.label and record.label in _NO_LABEL for record in sample)
    if unlabelled and kind == Kind.CLASSIFIER:
        add_note(notes, "Some rows have no label, and do not count towards accuracy.")


def _text(tokenizing: Tokenizing, record: Record, notes: list[str]) -> str:
    """All of a record as one text, with a space between its parts where they have none."""
    text = chat_text(tokenizing.tokenizer, record, notes) if record.messages else record.text
    for part in filter(None, (record.pair, record.target)):
        spaced = not text or text[-1].isspace() or part[0].isspace()
        text += part if spaced else f" {part}"
    return text


def _windows(
    tokenizing: Tokenizing, sample: list[Record], context: int, notes: list[str], *, joined: bool, wanted: int
) -> list[Example]:
    room = context - sum(map(len, tokenizing.default_specials))
    windows = []
    whole_windows = []
    for running, group in groupby(sample, lambda record: record.running):
        records = list(group)
        if running and joined:
            records = [Record("".join(record.text for record in records))]
        for record in records:
            if record.ids:
                # Token ids are taken as they are, with whatever special tokens they have.
                starts = range(0, len(record.ids) - 1, context)
                new = [_given_ids(tokenizing, record, start, start + context) for start in starts]
                windows += new
                whole_windows += new
                continue
            ids = tokenizing.token_ids(_text(tokenizing, record, notes))
            for start in range(0, len(ids) - 1, room):
                window = tokenizing.with_default_specials(ids[start : start + room])
                windows.append(Example(window, tokenizing.segments(window)))
                if not running or start + room <= len(ids):
                    whole_windows.append(windows[-1])
    # The short window at the end of a passage serves only where whole ones are too few.
    return whole_windows if sum(map(len, whole_windows)) >= wanted else windows


def _given_ids(tokenizing: Tokenizing, record: Record, start: int, end: int) -> Example:
    ids = list((record.ids or ())[start:end])
    if max(ids) >= tokenizing.hooked.vocabulary_size:
        raise ManyheadsError(
            f"{record.where} has the token id {max(ids)}, and the model has {tokenizing.hooked.vocabulary_size} "
            "tokens; tokenize the data with this model's tokenizer, or give it as text"
        )
    # Segment ids of 0 alone say nothing, and models without segments take none.
    type_ids = list((record.type_ids or ())[start:end])
    return Example(ids, type_ids if any(type_ids) else None)


def _embedded_texts(tokenizing: Tokenizing, record: Record, context: int, notes: list[str]) -> list[Example]:
    """An embedding model reads each text of a pair by itself, after its prompt."""
    pooling = tokenizing.hooked.pooling
    assert pooling is not None
    context = min(context, pooling.most_tokens or context)
    if record.ids:
        return [_given_ids(tokenizing, record, 0, context)]
    text = chat_text(tokenizing.tokenizer, record, notes) if record.messages else record.text
    texts = [pooling.prepared(part.strip()) for part in (text, record.pair) if part]
    examples = filter(None, (_example(tokenizing, Record(text), context, notes) for text in texts))
    return [replace(example, rating=_rating(record)) for example in examples]


def _rating(record: Record) -> Rating | None:
    return None if record.score is None else Rating(f"{record.text}\n{record.pair}", record.score)


def _example(tokenizing: Tokenizing, record: Record, context: int, notes: list[str]) -> Example | None:
    hooked = tokenizing.hooked
    tokenizer = tokenizing.tokenizer
    label = _label(hooked, record, notes)
    if record.ids:
        return replace(_given_ids(tokenizing, record, 0, context), label=label)
    if hooked.kind == Kind.SEQ2SEQ and record.messages and len(record.messages) > 1:
        # The decoder's part of a chat is the last reply.
        *asked, reply = record.messages
        if reply["role"] == "assistant":
            record = replace(record, messages=tuple(asked), target=message_text(reply))
    text = chat_text(tokenizer, record, notes) if record.messages else record.text
    encoding = tokenizer(
        text.strip() if record.running else text,
        record.pair,
        truncation=True,
        max_length=context,
        add_special_tokens=not (record.messages and tokenizer.chat_template),  # A template writes its own.
    )
    ids = tokenizing.checked(encoding["input_ids"])
    if not ids:
        return None
    if hooked.kind == Kind.SEQ2SEQ and record.target:
        targets = tokenizer(text_target=record.target, truncation=True, max_length=context)["input_ids"]
        return Example(ids, None, [hooked.decoder_start_id, *targets[:-1]], tokenizing.checked(targets))
    typed_pair = None if record.pair else tokenizing.segments(ids)
    rating = _rating(record) if hooked.kind in _RATED else None
    return Example(ids, typed_pair or encoding.get("token_type_ids"), label=label, rating=rating)


def _label(hooked: HookedModel, record: Record, notes: list[str]) -> int | None:
    if hooked.kind != Kind.CLASSIFIER or record.label in _NO_LABEL:
        return None
    if record.classes:
        return match_classes(hooked.labels, record.classes, notes)[int(str(record.label))]
    return label_number(hooked, str(record.label), record.where)


def label_number(hooked: HookedModel, label: str, where: str) -> int:
    return find_label(hooked.labels, label, where)
