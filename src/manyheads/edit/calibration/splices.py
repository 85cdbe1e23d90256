"""New examples made from the halves of old ones."""

import random
from collections.abc import Sequence

from manyheads.models.batch import Example


def spliced(examples: Sequence[Example], context: int, seed: int) -> list[Example]:
    """The start of each single text, joined to the end of another.

    A classifier is sure of nearly all the text that it was trained on, so that text hardly shows where its
    decisions lie. Splices fall between the classes.
    """
    rng = random.Random(seed)
    singles = [example.ids for example in examples if len(example) > 3 and not any(example.type_ids or ())]
    splices = []
    for first in singles:
        second = rng.choice(singles)
        start, end = first[: rng.randint(2, len(first) - 1)], second[rng.randint(1, len(second) - 2) :]
        if len(start) + len(end) <= context:
            splices.append(Example([*start, *end]))
    return splices
