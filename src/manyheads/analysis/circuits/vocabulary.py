"""A head's maps between tokens, without ever forming a vocabulary-by-vocabulary matrix."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear, normalize

from manyheads.analysis.circuits.maps import Factor, Maps
from manyheads.analysis.circuits.words import common_words, effective_embeddings
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.embeddings import embedding, has_unembedding, unembedding
from manyheads.models.weights.norms import ReadPoint, Streams

Pairs = list[tuple[str, str]]
Projected = Float[Tensor, "words d_head"]

_SHOWN = 6
_SHORTLIST = 48
_SAMPLED = 256  # attended words, for the shares that a head promotes and suppresses
_AMONG = 10
_MOST_PROJECTED = 2**22  # numbers held at once
_PIECE = 8192  # tokens handled at once


class Vocabulary:
    """Tokens are sought among the first `size` whole words."""

    def __init__(self, tokenizing: Tokenizing, streams: Streams, size: int | None) -> None:
        self.hooked = tokenizing.hooked
        self.streams = streams
        words = common_words(tokenizing, size)
        self.tokens = list(words)
        self.labels = list(words.values())
        # The lowest layer that has an MLP below it. A decoder cannot run a word alone, so it has none.
        self._first_deep = next(
            (layer for layer in self.hooked.layers if layer.index and not layer.in_decoder), None
        )
        self._last_arrival: dict[tuple[bool, int, bool], Tensor] = {}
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
        queries = _projected(self._arriving(layer, self.streams.query_read_point(layer)), maps.qk.left)
        keys = _projected(self._arriving(layer, self.streams.key_read_point(layer)), maps.qk.right)
        return [self._extremes(rows, columns)[0] for rows, columns in zip(queries, keys, strict=True)]

    def written(self, layer: Layer, maps: Maps) -> list[dict[str, Any]]:
        """For each head, the fields of `HeadCircuit` that say what attending to a word does to the logits."""
        if not self._reaches_logits(layer):
            return [{"writes": []} for _ in maps.ov.left]
        values = _projected(self._arriving(layer, self.streams.key_read_point(layer)), maps.ov.left)
        logits = _projected(self._logits, self._at_the_end(layer, maps))
        found = []
        for rows, columns in zip(values, logits, strict=True):
            raised, lowered = self._extremes(rows, columns)
            promoted, suppressed = _shares_of_self(rows, columns)
            found.append(
                {
                    "writes": raised,
                    "suppresses": lowered,
                    "promotes_attended": promoted,
                    "suppresses_attended": suppressed,
                }
            )
        return found

    def _extremes(self, sources: Projected, targets: Projected) -> tuple[Pairs, Pairs]:
        """The highest and the lowest target of each of the sources that the head responds to most."""
        responses = (sources @ (targets.T @ targets) * sources).sum(-1)
        shortlist = responses.topk(min(_SHORTLIST, len(sources))).indices
        scores = sources[shortlist] @ targets.T
        return self._best_pairs(shortlist, scores), self._best_pairs(shortlist, -scores)

    def _best_pairs(self, sources: Tensor, scores: Float[Tensor, "sources words"]) -> Pairs:
        """No target is named twice."""
        values, targets = scores.max(-1)
        candidates = zip(values.tolist(), sources.tolist(), targets.tolist(), strict=True)
        pairs: dict[int, int] = {}
        for score, source, target in sorted(candidates, reverse=True):
            if score > 0:
                pairs.setdefault(target, source)
        return [(self.labels[source], self.labels[target]) for target, source in pairs.items()][:_SHOWN]

    def _reaches_logits(self, layer: Layer) -> bool:
        return has_unembedding(self.hooked) and layer.in_decoder == self.hooked.has_decoder

    def _at_the_end(self, layer: Layer, maps: Maps) -> Factor:
        end = self.streams.end(layer.in_decoder)
        return end.norm.passed(self.streams.carried(maps.ov.right, self.streams.depth(layer), end))

    def _arriving(self, layer: Layer, read_point: ReadPoint) -> Float[Tensor, "words d_model"]:
        """The words at unit length, as a norm leaves them, less what they have in common."""
        deep = bool(
            self._first_deep and not read_point.in_decoder and (layer.index or layer.stack == "cross")
        )
        index = read_point.in_decoder, read_point.depth, deep
        if index not in self._last_arrival:
            rows, depth = self._effective if deep else (embedding(self.hooked, self.tokens), 0)
            rows = normalize(self.streams.carried(rows, depth, read_point), dim=-1)
            self._last_arrival = {index: rows - rows.mean(0)}
        return self._last_arrival[index]

    @cached_property
    def _effective(self) -> tuple[Tensor, int]:
        """With the number of the stream's norms that they have passed."""
        assert self._first_deep is not None
        rows = effective_embeddings(self.hooked, self.streams, self._first_deep, self.tokens)
        return rows, self.streams.query_read_point(self._first_deep).depth


def _shares_of_self(values: Projected, logits: Projected) -> tuple[float, float]:
    """How often an attended word is itself among the ten that are raised most, and among the ten lowered most."""
    sample = torch.linspace(0, len(values) - 1, min(_SAMPLED, len(values)), device=values.device).long()
    scores = values[sample] @ logits.T
    own = scores.gather(1, sample[:, None])
    raised = ((scores > own).count_nonzero(-1) < _AMONG) & (own[:, 0] > 0)
    lowered = ((scores < own).count_nonzero(-1) < _AMONG) & (own[:, 0] < 0)
    return raised.float().mean().item(), lowered.float().mean().item()


def _projected(words: Float[Tensor, "words d_model"], factor: Factor) -> Iterator[Tensor]:
    """For each head, [words, d_head]. Several heads go through one linear map, which a CPU multiplies fastest."""
    for group in factor.split(max(1, _MOST_PROJECTED // (len(words) * factor.shape[1]))):
        yield from linear(words, group.flatten(0, 1), None).split(factor.shape[1], dim=1)


def _round_trip(hooked: HookedModel) -> Float[Tensor, "d_model d_model"]:
    """`W_U W_E` over the whole vocabulary, with the logits centred.

    Raising all logits alike changes no prediction, yet it would outweigh the rest: in GPT-2 it turns the sign of
    some heads' scores.
    """
    size = hooked.vocabulary_size
    pieces = [slice(start, min(start + _PIECE, size)) for start in range(0, size, _PIECE)]
    mean = torch.stack([unembedding(hooked, piece).sum(0) for piece in pieces]).sum(0) / size
    total = mean.new_zeros(len(mean), len(mean))
    for piece in pieces:
        total.addmm_((unembedding(hooked, piece) - mean).T, embedding(hooked, piece))
    return total
