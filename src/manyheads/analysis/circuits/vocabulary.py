"""A head's maps between tokens, without ever forming a vocabulary-by-vocabulary matrix."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear, normalize

from manyheads.analysis.circuits.maps import Factor, Maps
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.embeddings import embedding, has_unembedding, unembedding
from manyheads.models.weights.norms import ReadPoint, Streams

Pairs = list[tuple[str, str]]

_SHOWN = 6
_SHORTLIST = 48
_FEWEST_WORDS = 64
_OUTLIERS = 1 / 8
_MOST_PROJECTED = 2**22  # numbers held at once
_PIECE = 8192  # tokens handled at once


class Vocabulary:
    """Pairs of tokens are sought among the first `size` whole words, since vocabularies list common ones early."""

    def __init__(self, tokenizing: Tokenizing, streams: Streams, size: int | None) -> None:
        self.hooked = tokenizing.hooked
        self.streams = streams
        words = dict(islice(_words(tokenizing), size))
        if len(words) >= _FEWEST_WORDS:
            words = {token: words[token] for token in _well_trained(self.hooked, list(words))}
        else:
            words = {token: tokenizing.tokenizer.decode([token]) for token in tokenizing.ordinary_ids[:size]}
        self.tokens = list(words)
        self.labels = [word.replace("\ufffd", "·") for word in words.values()]
        self._last_arrival: dict[tuple[bool, int], Tensor] = {}
        if has_unembedding(self.hooked):
            rows = unembedding(self.hooked, self.tokens)
            self._logits = rows - rows.mean(0)
            self._round_trip = _round_trip(self.hooked)

    def copying(self, layer: Layer, maps: Maps) -> list[float | None]:
        """The sum of the eigenvalues of the token-to-logit map, over the sum of their sizes."""
        if not self._reaches_logits(layer):
            return [None] * len(maps.ov.left)
        reading = self.streams.traced_back(maps.ov.left, self.streams.key_read_point(layer), 0)
        small = self._at_the_end(layer, maps) @ self._round_trip @ reading.mT
        # NumPy's solver, since torch's fails to converge on the repeated eigenvalues of a perfect copier.
        eigenvalues = torch.from_numpy(np.linalg.eigvals(small.cpu().double().numpy()))
        return (eigenvalues.real.sum(-1) / eigenvalues.abs().sum(-1)).nan_to_num(0).tolist()

    def looks_for(self, layer: Layer, maps: Maps) -> list[Pairs]:
        queries = self._arriving(self.streams.query_read_point(layer))
        keys = self._arriving(self.streams.key_read_point(layer))
        return self._strongest(queries, maps.qk.left, maps.qk.right, keys)

    def writes(self, layer: Layer, maps: Maps) -> list[Pairs]:
        if not self._reaches_logits(layer):
            return [[] for _ in maps.ov.left]
        values = self._arriving(self.streams.key_read_point(layer))
        return self._strongest(values, maps.ov.left, self._at_the_end(layer, maps), self._logits)

    def _strongest(self, sources: Tensor, left: Factor, right: Factor, targets: Tensor) -> list[Pairs]:
        """The best target of each of the sources that the head responds to most; no target is named twice."""
        found = []
        for rows, columns in zip(_projected(sources, left), _projected(targets, right), strict=True):
            responses = (rows @ (columns.T @ columns) * rows).sum(-1)
            shortlist = responses.topk(min(_SHORTLIST, len(rows))).indices
            scores, best = (rows[shortlist] @ columns.T).max(-1)
            pairs: dict[int, int] = {}
            candidates = zip(scores.tolist(), shortlist.tolist(), best.tolist(), strict=True)
            for score, source, target in sorted(candidates, reverse=True):
                if score > 0:
                    pairs.setdefault(target, source)
            found.append(
                [(self.labels[source], self.labels[target]) for target, source in pairs.items()][:_SHOWN]
            )
        return found

    def _reaches_logits(self, layer: Layer) -> bool:
        return has_unembedding(self.hooked) and layer.in_decoder == self.hooked.has_decoder

    def _at_the_end(self, layer: Layer, maps: Maps) -> Factor:
        end = self.streams.end(layer.in_decoder)
        return end.norm.passed(self.streams.carried(maps.ov.right, self.streams.depth(layer), end))

    def _arriving(self, read_point: ReadPoint) -> Float[Tensor, "words d_model"]:
        """The words at unit length, as a norm leaves them, less what they have in common."""
        index = read_point.in_decoder, read_point.depth
        if index not in self._last_arrival:
            rows = normalize(self.streams.carried(embedding(self.hooked, self.tokens), 0, read_point), dim=-1)
            self._last_arrival = {index: rows - rows.mean(0)}
        return self._last_arrival[index]


def _projected(words: Float[Tensor, "words d_model"], factor: Factor) -> Iterator[Tensor]:
    """For each head, [words, d_head]. Several heads go through one linear map, which a CPU multiplies fastest."""
    for group in factor.split(max(1, _MOST_PROJECTED // (len(words) * factor.shape[1]))):
        yield from linear(words, group.flatten(0, 1), None).split(factor.shape[1], dim=1)


def _round_trip(hooked: HookedModel) -> Float[Tensor, "d_model d_model"]:
    """`W_U W_E` over the whole vocabulary, with the logits centred."""
    size = hooked.vocabulary_size
    pieces = [slice(start, min(start + _PIECE, size)) for start in range(0, size, _PIECE)]
    mean = torch.stack([unembedding(hooked, piece).sum(0) for piece in pieces]).sum(0) / size
    total = mean.new_zeros(len(mean), len(mean))
    for piece in pieces:
        total.addmm_((unembedding(hooked, piece) - mean).T, embedding(hooked, piece))
    return total


def _well_trained(hooked: HookedModel, tokens: list[int]) -> list[int]:
    """Fragments that hardly occur alone have outlying embeddings, which would top every head's list."""
    rows = embedding(hooked, tokens)
    nearest = (rows - rows.mean(0)).norm(dim=-1).argsort(stable=True)[: int(len(tokens) * (1 - _OUTLIERS))]
    return [tokens[index] for index in sorted(nearest.tolist())]


def _words(tokenizing: Tokenizing) -> Iterator[tuple[int, str]]:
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
