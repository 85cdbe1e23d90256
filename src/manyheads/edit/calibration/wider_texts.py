"""Texts of other lengths and words than the user's, since an embedding model is asked about anything."""

import random
from collections.abc import Callable
from dataclasses import replace

from manyheads.data.corpus import Corpus
from manyheads.data.prose import built_in_prose
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Example

_LONGEST_TEXT = 64
_SHORTEST_TEXT = 6


def wider_texts(tokenizing: Tokenizing, corpus: Corpus, tokens: int, seed: int) -> list[list[Example]]:
    """Stretches of the user's text and of the built-in prose, with some of their words drawn at random."""
    text_format = tokenizing.hooked.text_format
    assert text_format is not None
    rng = random.Random(seed)
    special = tokenizing.special_ids
    words = tokenizing.ordinary_ids
    own = [token for example in corpus.examples for token in example.ids if token not in special]
    prose = tokenizing.token_ids(" ".join(record.text.strip() for record in built_in_prose()))
    prompts = (text_format.prompt, *text_format.named_prompts)
    frames = [replace(text_format, prompt=prompt).frame(tokenizing.tokenizer) for prompt in prompts]
    longest = min(corpus.context, text_format.most_tokens)

    def stretch(text: list[int], most_replaced: float) -> list[int]:
        length = rng.randint(_SHORTEST_TEXT, _LONGEST_TEXT)
        start = rng.randrange(max(1, len(text) - length))
        replaced = rng.uniform(0, most_replaced)
        return [
            rng.choice(words) if rng.random() < replaced else token for token in text[start : start + length]
        ]

    def many(draw: Callable[[], list[int]], wanted: float) -> list[Example]:
        examples = []
        while wanted > 0:
            before, after = rng.choice(frames)
            ids = [*before, *draw()][: longest - len(after)] + after
            examples.append(Example(ids, tokenizing.segments(ids)))
            wanted -= len(ids)
        return examples

    return [
        many(lambda: stretch(own or prose, 0.4), tokens / 2),
        many(lambda: stretch(prose, 0.4), tokens / 2),
    ]
