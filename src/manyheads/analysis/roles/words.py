"""From attention between sub-word pieces to attention between words (Clark et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from manyheads.analysis.reduction import PatternView
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Example


@dataclass(frozen=True, eq=False)
class Words:
    example: Example
    pieces: Float[Tensor, "words tokens"]  # 1 where the token is part of the word

    @cached_property
    def apart(self) -> Bool[Tensor, "words words"]:
        """Whether both words have tokens, and none in common."""
        present = self.pieces.any(1)
        return (self.pieces @ self.pieces.T == 0) & present & present[:, None]

    @cached_property
    def same(self) -> Bool[Tensor, "words words"]:
        common, sizes = self.pieces @ self.pieces.T, self.pieces.sum(1)
        return (common == sizes) & (common == sizes[:, None])


def words_of(tokenizing: Tokenizing, text: str, spans: Sequence[tuple[int, int]]) -> Words | None:
    """None where the text is too long for the model, or the tokenizer does not say where its tokens are."""
    encoded = tokenizing.encode(text)
    if not 0 < len(encoded.ids) <= tokenizing.hooked.context:
        return None
    (starts, ends), (firsts, lasts) = torch.tensor(spans).T[:, :, None], torch.tensor(encoded.spans).T
    pieces = (firsts < ends) & (lasts > starts)
    return Words(encoded.example, pieces.float()) if pieces.any() else None


def between_words(
    view: PatternView, row: int, words: Words, pattern: Float[Tensor, "batch heads query key"]
) -> Float[Tensor, "heads words words"]:
    """Summed over the target's pieces and averaged over the source's, with 0 from a word to itself."""
    # A decoder reads the text behind its start token.
    start = int(view.layer.in_decoder)
    length = len(words.example) - start
    pieces = words.pieces[:, :length]
    weights = pattern[row, :, start : start + length, start : start + length].float().cpu()
    return (pieces / pieces.sum(1, keepdim=True).clamp(min=1)) @ weights @ pieces.T * words.apart
