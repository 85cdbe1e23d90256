"""The word error rate of a speech model."""

import re
from collections.abc import Sequence

from manyheads.models.batch import Example
from manyheads.models.model import HookedModel
from manyheads.models.speech import transcribe
from manyheads.progress import track


def word_error_rate(hooked: HookedModel, examples: Sequence[Example]) -> float | None:
    """Against the user's transcript where there is one, and else against the intact model's."""

    def decoded(ids: Sequence[int] | None) -> str:
        return hooked.text_tokenizer.decode(ids or [], skip_special_tokens=True)

    errors = total = 0
    for example in track(examples, "Transcribing"):
        expected = _words(example.transcript or decoded(example.targets))
        errors += edit_distance(expected, _words(decoded(transcribe(hooked, example))))
        total += len(expected)
    return errors / total if total else None


def edit_distance(expected: Sequence[str], found: Sequence[str]) -> int:
    """The fewest words to add, drop or replace."""
    above = list(range(len(found) + 1))
    for row, word in enumerate(expected, 1):
        costs = [row]
        for column, other in enumerate(found, 1):
            costs.append(min(above[column] + 1, costs[-1] + 1, above[column - 1] + (word != other)))
        above = costs
    return above[-1]


def _words(text: str) -> list[str]:
    """Case and punctuation do not count."""
    return re.sub(r"[^\w\s]", "", text.casefold().replace("-", " ")).split()
