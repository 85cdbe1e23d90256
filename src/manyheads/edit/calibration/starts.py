"""Very short windows that begin with many different tokens.

A causal model makes its attention sink out of whatever token comes first. If an edit spoils that for some token,
every text that starts with it turns to noise, and ordinary windows show a fit only a hundred first tokens.
"""

import random
from collections.abc import Sequence

from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Example

_LENGTH = 3
_SHARE = 0.08  # of the tokens of the text
_CANDIDATES = 50_000


def varied_starts(tokenizing: Tokenizing, texts: Sequence[Example], rng: random.Random) -> list[Example]:
    """None are needed where the tokenizer always puts a BOS first."""
    tokens = [token for example in texts for token in example.ids]
    if tokenizing.default_specials[0] or len(tokens) < _LENGTH:
        return []
    vocabulary = tokenizing.ordinary_ids[:_CANDIDATES]
    # Spaces and punctuation are the ones that fail.
    marks = [token for token in vocabulary if not any(map(str.isalnum, tokenizing.tokenizer.decode([token])))]
    count = round(_SHARE * len(tokens) / _LENGTH)
    used = sorted(set(tokens))
    pools = (
        (sorted({*marks} & {*used}), count // 8),
        (marks, count // 2),
        (used, count // 4),
        (vocabulary, count // 8),
    )
    firsts = [token for pool, most in pools for token in rng.sample(pool, min(most, len(pool)))]
    indices = [rng.randrange(len(tokens) - _LENGTH + 1) for _ in firsts]
    return [
        Example([first, *tokens[index : index + _LENGTH - 1]])
        for first, index in zip(firsts, indices, strict=True)
    ]
