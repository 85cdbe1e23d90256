"""The user's records, or the built-in prose, as examples that fit a model and a token budget."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from manyheads.compute.memory import free_memory, require_memory
from manyheads.data.media import read_media
from manyheads.data.prose import built_in_prose
from manyheads.data.record_examples import READ_IN_PASSAGES, as_examples
from manyheads.data.sampling import clipped, pieces, spread_evenly, subsample
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.chats import message_text
from manyheads.files.media.items import holds_media
from manyheads.files.notes import add_note
from manyheads.files.text.decoding import STANDARD_INPUT, check_encoding
from manyheads.files.text.records import Columns, Record, read_records
from manyheads.models.batch import Example
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.units import parse_count

# Generous against the usual 4, so that a piece fills a passage and a thinned sample still fills the budget.
_CHARACTERS_PER_TOKEN = 8
# A tokenizer takes hundreds of bytes for each character that it is given, even if it is told to keep few tokens.
_MOST_CHARACTERS_PER_TOKEN = 256
_SHORTEST_CONTEXT = 8
_LONGEST_DEFAULT_TEXT = 512  # up to here, a text is cut only where sentence-transformers would cut it
_RECORDS_AT_ONCE = 32
_TOO_LITTLE_TEXT = "the data holds no text of two tokens or more; give more text"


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
    hooked: HookedModel,
    data_options: DataOptions,
    *,
    tokens: int,
    context: int,
    held_out: int = 0,
    maps: bool = True,
) -> Corpus:
    """Examples spread evenly over the input. `tokens` and `context` are defaults for what the request leaves open.

    `held_out` more tokens are set aside, or a fifth of the input where that is less. `maps` says whether the
    caller makes whole attention maps, which must then fit in memory.
    """
    if hooked.medium != Medium.TEXT:
        return _media_corpus(hooked, data_options, tokens, held_out)
    tokens = tokens if data_options.tokens is None else parse_count(data_options.tokens, "--tokens")
    context = min(tokens, passage_length(hooked, data_options, context, maps=maps))
    notes: list[str] = []
    records = _records(hooked, data_options, context, notes)
    budget = 4 * _CHARACTERS_PER_TOKEN * (tokens + held_out)
    sample, stride = subsample(
        records, lambda record: min(_size(record), context * _CHARACTERS_PER_TOKEN), budget
    )

    pool = as_examples(
        Tokenizing(hooked), sample, context, notes, joined=stride == 1, wanted=tokens + held_out
    )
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
    context = passage_length(hooked, data_options, context)
    tokenizing = Tokenizing(hooked)
    records = _records(hooked, data_options, context, notes)
    found = False
    while part := list(islice(records, _RECORDS_AT_ONCE)):
        examples = as_examples(tokenizing, part, context, notes, joined=True, wanted=sys.maxsize)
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
    if hooked.kind in READ_IN_PASSAGES:
        records = pieces(records, context * _CHARACTERS_PER_TOKEN)
    else:
        records = (record for record in records if not record.is_empty())
    return (clipped(record, context * _MOST_CHARACTERS_PER_TOKEN) for record in records)


def _spread(examples: list[Example], tokens: int) -> list[Example]:
    """The two texts of a rated pair stay together."""
    runs = groupby(examples, lambda example: example.rating or id(example))
    rows = [list(row) for _, row in runs]
    chosen = spread_evenly([sum(map(len, row)) for row in rows], tokens)
    return [example for index in chosen for example in rows[index]]


def passage_length(hooked: HookedModel, data_options: DataOptions, default: int, *, maps: bool = True) -> int:
    if hooked.text_format:
        default = max(default, min(hooked.text_format.most_tokens, _LONGEST_DEFAULT_TEXT))
    context = (
        min(default, hooked.context)
        if data_options.context is None
        else parse_count(data_options.context, "--context")
    )
    if context > hooked.context:
        raise ManyheadsError(f"--context {context} is past this model's limit of {hooked.context} tokens")
    if not maps:
        return context
    # Scores, their softmax and the reductions of one layer's maps are alive together.
    bytes_per_score = 6 * 4 * max(1, *(len(layer.head_ids) for layer in hooked.layers))
    fitting = 2 ** (math.isqrt(free_memory(hooked.device) // bytes_per_score // 2) or 1).bit_length() // 2
    what = f"attention over {context} tokens"
    require_memory(bytes_per_score * context**2, hooked.device, what, f"try --context {fitting}")
    return context


def _size(record: Record) -> int:
    chat = sum(len(message_text(message)) for message in record.messages or ())
    return len(record.text) + chat + len(record.ids or ())
