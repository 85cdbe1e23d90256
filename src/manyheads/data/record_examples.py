"""Records as the examples that each kind of model reads."""

from dataclasses import replace
from itertools import groupby

from manyheads.data.chats import chat_text
from manyheads.data.labels import find_label, match_classes
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.chats import message_text
from manyheads.files.notes import add_note
from manyheads.files.text.records import Record
from manyheads.models.batch import Example, Rating
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.models.model import HookedModel

READ_IN_PASSAGES = (Kind.CAUSAL, Kind.MASKED)
_RATED = (Kind.EMBEDDING, Kind.REGRESSOR)
# GLUE and its kin mark an unlabelled row with -1.
_NO_LABEL = (None, "-1")


def as_examples(
    tokenizing: Tokenizing,
    records: list[Record],
    context: int,
    notes: list[str],
    *,
    joined: bool,
    wanted: int,
) -> list[Example]:
    """`joined` says that the pieces follow one another in the input. `wanted` is the number of tokens sought."""
    _note_unused_columns(tokenizing.hooked.kind, records, notes)
    if tokenizing.hooked.kind in READ_IN_PASSAGES:
        return _passages(tokenizing, records, context, notes, joined=joined, wanted=wanted)
    if tokenizing.hooked.text_format:
        return [each for record in records for each in _formatted(tokenizing, record, context, notes)]
    return list(filter(None, (_example(tokenizing, record, context, notes) for record in records)))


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


def _passages(
    tokenizing: Tokenizing, sample: list[Record], context: int, notes: list[str], *, joined: bool, wanted: int
) -> list[Example]:
    room = context - sum(map(len, tokenizing.default_specials))
    passages = []
    whole_passages = []
    for running, group in groupby(sample, lambda record: record.running):
        records = list(group)
        if running and joined:
            records = [Record("".join(record.text for record in records))]
        for record in records:
            if record.ids:
                # Token ids are taken as they are, with whatever special tokens they have.
                starts = range(0, len(record.ids) - 1, context)
                new = [_given_ids(tokenizing, record, start, start + context) for start in starts]
                passages += new
                whole_passages += new
                continue
            ids = tokenizing.token_ids(_text(tokenizing, record, notes))
            for start in range(0, len(ids) - 1, room):
                passage = tokenizing.with_default_specials(ids[start : start + room])
                passages.append(Example(passage, tokenizing.segments(passage)))
                if not running or start + room <= len(ids):
                    whole_passages.append(passages[-1])
    # The short passage at the end of a piece serves only where whole ones are too few.
    return whole_passages if sum(map(len, whole_passages)) >= wanted else passages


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


def _formatted(tokenizing: Tokenizing, record: Record, context: int, notes: list[str]) -> list[Example]:
    """A record as sentence-transformers reads it. An embedding model takes each text of a pair by itself."""
    hooked = tokenizing.hooked
    text_format = hooked.text_format
    assert text_format is not None
    label = _label(hooked, record, notes)
    if record.ids:
        return [
            replace(_given_ids(tokenizing, record, 0, min(context, text_format.most_tokens)), label=label)
        ]
    text = chat_text(tokenizing.tokenizer, record, notes) if record.messages else record.text
    text = text.strip() if record.running else text
    parts = (
        [(text, record.pair)] if text_format.pairs else [(part, None) for part in (text, record.pair) if part]
    )
    examples = []
    for first, second in parts:
        example = text_format.encode(tokenizing.tokenizer, first, second, context)
        typed_pair = None if second else tokenizing.segments(example.ids)
        if ids := tokenizing.checked(list(example.ids)):
            rating = _rating(record) if hooked.kind in _RATED else None
            examples.append(Example(ids, typed_pair or example.type_ids, label=label, rating=rating))
    return examples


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
    return find_label(hooked.labels, str(record.label), record.where)
