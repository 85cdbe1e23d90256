"""From attention between sub-word pieces to attention between words (Clark et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    apart: Bool[Tensor, "words words"]  # both words have tokens, and none in common
    same: Bool[Tensor, "words words"]  # they have all their tokens in common


def words_of(tokenizing: Tokenizing, text: str, spans: Sequence[tuple[int, int]]) -> Words | None:
    """None where the text is too long for the model, or the tokenizer does not say where its tokens are."""
    encoded = tokenizing.encode(text)
    if not 0 < len(encoded.ids) <= tokenizing.hooked.context:
        return None
    word_starts, word_ends = torch.tensor(spans).T[:, :, None]
    token_starts, token_ends = torch.tensor(encoded.spans).T
    pieces = ((token_starts < word_ends) & (token_ends > word_starts)).float()
    if not pieces.any():
        return None
    common = pieces @ pieces.T
    sizes = pieces.sum(1)
    apart = (common == 0) & (sizes > 0) & (sizes[:, None] > 0)
    return Words(encoded.example, pieces, apart, same=(common == sizes) & (common == sizes[:, None]))


def between_words(
    view: PatternView, row: int, words: Words, pattern: Float[Tensor, "batch heads query key"]
) -> Float[Tensor, "heads words words"]:
    """Summed over the target's pieces and averaged over the source's, with 0 from a word to itself."""
    text = slice(view.start, len(words.example))
    pieces = words.pieces[:, : len(words.example) - view.start]
    weights = pattern[row, :, text, text].float().cpu()
    return (pieces / pieces.sum(1, keepdim=True).clamp(min=1)) @ weights @ pieces.T * words.apart
