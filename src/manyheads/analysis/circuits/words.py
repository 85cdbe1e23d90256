"""The words among which a head's tokens are sought, and what they have become when a deep head reads them."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Batch, Example
from manyheads.models.layers import Layer
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.models.weights.embeddings import embedding
from manyheads.models.weights.norms import Streams
from manyheads.progress import track

_FEWEST_WORDS = 64
_OUTLIERS = 1 / 8
_POSITION = 8  # an ordinary one, since the first position's embedding is unlike all others


def common_words(tokenizing: Tokenizing, size: int | None) -> dict[int, str]:
    """By token, from among the first `size` whole words, since vocabularies list common ones early."""
    words = dict(islice(_whole_words(tokenizing), size))
    if len(words) >= _FEWEST_WORDS:
        words = {token: words[token] for token in _well_trained(tokenizing.hooked, list(words))}
    else:
        words = {token: tokenizing.tokenizer.decode([token]) for token in tokenizing.ordinary_ids[:size]}
    return {token: word.replace("\ufffd", "·") for token, word in words.items()}


def effective_embeddings(
    hooked: HookedModel, streams: Streams, layer: Layer, tokens: Sequence[int]
) -> Float[Tensor, "words d_model"]:
    """Each token, run alone through the blocks below `layer`, as it enters the norm through which that layer reads.

    The first MLP rewrites an embedding so thoroughly that deeper heads hardly see the original (McDougall et al. 2023).
    """
    takes_positions = "position_ids" in inspect.signature(hooked.model.forward).parameters
    positions = [min(_POSITION, hooked.context - 1)] if takes_positions else None
    decoder_ids = [hooked.decoder_start_id] if hooked.has_decoder else None
    examples = [Example([token], decoder_ids=decoder_ids, positions=positions) for token in tokens]
    rows = []

    def keep(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        stream = arguments[0] if arguments else keywords["hidden_states"]
        rows.append(stream.detach().flatten(0, -2).to(hooked.device, torch.float32))

    reader = streams.query_read_point(layer).norm.module or layer.attention
    with reader.register_forward_pre_hook(keep, with_kwargs=True):
        for start in track(range(0, len(examples), BATCH_TOKENS), "Embedding words"):
            hooked.run(Batch.of(examples[start : start + BATCH_TOKENS], 0, hooked.device), until=reader)
    return torch.cat(rows)


def _well_trained(hooked: HookedModel, tokens: list[int]) -> list[int]:
    """Fragments that hardly occur alone have outlying embeddings, which would top every head's list."""
    rows = embedding(hooked, tokens)
    nearest = (rows - rows.mean(0)).norm(dim=-1).argsort(stable=True)[: int(len(tokens) * (1 - _OUTLIERS))]
    return [tokens[index] for index in sorted(nearest.tolist())]


def _whole_words(tokenizing: Tokenizing) -> Iterator[tuple[int, str]]:
    tokenizer = tokenizing.tokenizer
    # Byte-level and SentencePiece vocabularies mark the start of a word. WordPiece marks the rest, with ##.
    marks = "\u0120\u2581"
    marked = any(piece[0] in marks for piece in tokenizer.tokenize("a b"))
    for token in tokenizing.ordinary_ids:
        piece = tokenizer.convert_ids_to_tokens(token)
        if piece and (piece[0] in marks or not marked):
            word = tokenizer.decode([token]).strip()
            if len(word) > 2 and word.isalnum():
                yield token, word
