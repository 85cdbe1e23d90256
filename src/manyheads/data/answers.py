"""The tokens of an answer, which depend on the text that it follows, and their probability."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Example
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel

Tokens = tuple[int, ...]

# Texts that tokenizers keep apart from what follows, so that a word's ending can be tokenized as an ending.
_SEPARATORS = ("\n", "=", "(", "0")


@dataclass(frozen=True)
class Continued:
    """A prompt's tokens, and those of each text that may follow it."""

    context: list[int]
    endings: list[Tokens]
    # Whether some answer, written after the prompt, would change the prompt's last token.
    merges: bool = False


def agreement(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of tokens with which both begin."""
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def continued(tokenizing: Tokenizing, prompt: str, answers: Sequence[str], *, may_shorten: bool) -> Continued:
    """Tokenize the prompt and each answer together, as the model would have met them in a text.

    Where every answer merges with the prompt's last token, that token moves into the answers, if `may_shorten`.
    Where only some do, as 50 does in 1750, the prompt keeps its tokens, so that all answers follow the same ones.
    """
    context = tokenizing.token_ids(prompt)
    whole = [tokenizing.token_ids(prompt + answer) for answer in answers]
    kept = [agreement(context, tokens) for tokens in whole]
    merges = any(count < len(context) for count in kept)
    if merges and may_shorten and min(kept) > 0 and (max(kept) < len(context) or prompt[-1].isspace()):
        return Continued(context[: min(kept)], [tuple(tokens[min(kept) :]) for tokens in whole], merges)
    endings = [
        tuple(tokens[count:]) if count == len(context) else _as_ending(tokenizing, answer)
        for answer, tokens, count in zip(answers, whole, kept, strict=True)
    ]
    return Continued(context, endings, merges)


def followed_by(example: Example, tokens: Sequence[int]) -> Example:
    if example.decoder_ids is not None:
        return replace(example, decoder_ids=[*example.decoder_ids, *tokens])
    return replace(example, ids=[*example.ids, *tokens])


def log_probability(hooked: HookedModel, example: Example, position: int, tokens: Sequence[int]) -> float:
    """Of these tokens, the first of which is predicted at `position`."""
    if hooked.kind == Kind.MASKED and len(tokens) > 1:
        return -torch.inf
    [batch] = hooked.batches([followed_by(example, tokens[:-1])])
    predicts = torch.zeros_like(batch.queries(hooked.layers[-1])[1])
    predicts[0, position : position + len(tokens)] = True
    return hooked.outputs(batch, predicts).log_softmax(-1)[range(len(tokens)), list(tokens)].sum().item()


def _as_ending(tokenizing: Tokenizing, text: str) -> Tokens:
    """SentencePiece puts a space before a text that stands alone, which would make it a new word."""
    for separator in _SEPARATORS:
        before = tokenizing.token_ids(separator)
        whole = tokenizing.token_ids(separator + text)
        if before and whole[: len(before)] == before:
            return tuple(whole[len(before) :])
    return tuple(tokenizing.token_ids(text))
