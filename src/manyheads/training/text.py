"""The user's text as passages of UTF-8 bytes, with some kept out of the training."""

from collections.abc import Iterable, Iterator

import torch
from jaxtyping import UInt8
from torch import Tensor

from manyheads.data.sampling import pieces, spread_evenly, subsample
from manyheads.errors import ManyheadsError
from manyheads.files.chats import message_text
from manyheads.files.text.records import Record
from manyheads.training.llama import FIRST_ORDINARY, byte_tokenizer
from manyheads.training.recipes import Recipe
from manyheads.training.tasks import Sequences, TrainingData
from manyheads.units import parse_count

Passages = UInt8[Tensor, "_passages context"]

_DEFAULT_CONTEXT = 128
_SHORTEST_CONTEXT = 8
HELD_OUT_BYTES = 16_384
_HELD_OUT_SHARE = 10  # of a short text, one passage in this many
_PASSAGES_PER_PIECE = 8


def text_data(
    records: Iterable[Record], recipe: Recipe, context: int | str | None, tokens: int | str | None
) -> TrainingData:
    """Next-byte prediction on up to `tokens` bytes, by default as many as the recipe's steps read."""
    context = parse_count(_DEFAULT_CONTEXT if context is None else context, "--context")
    if context < _SHORTEST_CONTEXT:
        raise ManyheadsError(f"--context must be at least {_SHORTEST_CONTEXT}, not {context}")
    budget = recipe.steps * recipe.batch * context if tokens is None else parse_count(tokens, "--tokens")
    if budget < context:
        raise ManyheadsError(
            f"--tokens {budget} is less than one passage of {context}; raise it, or lower --context"
        )
    training, held_out = byte_passages(records, context, budget)

    def as_sequences(passages: Passages) -> Sequences:
        return Sequences.predicting(FIRST_ORDINARY + passages.long())

    def draw(count: int, generator: torch.Generator) -> Sequences:
        return as_sequences(training[torch.randint(len(training), (count,), generator=generator)])

    return TrainingData(byte_tokenizer(), draw, as_sequences(held_out))


def byte_passages(records: Iterable[Record], context: int, budget: int) -> tuple[Passages, Passages]:
    """Up to `budget` bytes to train on, and the held-out passages, both spread evenly over the input."""
    cut = pieces(_as_running_text(records), _PASSAGES_PER_PIECE * context)
    # Thinning can halve the sample, so it aims at more than is needed.
    sample, _ = subsample(
        (piece.text.encode(errors="replace") for piece in cut), len, 3 * (budget + HELD_OUT_BYTES)
    )
    text = b"".join(sample)
    # A passage that occurs twice counts once, so that none is both trained on and scored.
    starts = range(0, len(text) - context + 1, context)
    passages = list(dict.fromkeys(text[start : start + context] for start in starts))
    if len(passages) < 2:
        raise ManyheadsError(
            f"training needs at least two different passages of {context} bytes, one of them to hold out, and "
            f"the data has {len(passages)}; give more text or a smaller --context"
        )
    held_out_bytes = min(HELD_OUT_BYTES, context * len(passages) // _HELD_OUT_SHARE)
    held_out = set(spread_evenly([context] * len(passages), held_out_bytes))
    rest = [passage for index, passage in enumerate(passages) if index not in held_out]
    training = [rest[index] for index in spread_evenly([context] * len(rest), budget)]
    return _stacked(training), _stacked([passages[index] for index in sorted(held_out)])


def _as_running_text(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        if record.ids is not None:
            raise ManyheadsError(
                "the data is already tokenized, and train learns from the bytes of a text; give the text itself"
            )
        if record.running:
            yield record
        else:
            turns = [message_text(turn) for turn in record.messages or ()]
            parts = [record.text, record.pair, record.target, *turns]
            yield Record("".join(f"{part}\n" for part in parts if part), running=True)


def _stacked(passages: list[bytes]) -> Passages:
    return torch.frombuffer(bytearray().join(passages), dtype=torch.uint8).view(len(passages), -1)
