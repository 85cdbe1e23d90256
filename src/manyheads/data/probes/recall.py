"""Documents that state things once and ask for them at the end: needles, and passages to quote.

A needle is a sentence that gives a value to a key. Its question is the same sentence again, so the model has to
complete it with the value. A quotation repeats the start of an earlier passage, and the model has to go on with it.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from manyheads.data.answers import agreement
from manyheads.data.probes.needles import Purpose, needles, shuffled
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import UNSCORED, Example

_TOKENS_PER_NEEDLE = 96
_TOKENS_PER_QUOTE = 512
_LONGEST_QUOTE = 48
_CUE_SHARE = 1 / 6  # of a quotation, which is given and not asked for


@dataclass(frozen=True)
class Answer:
    """Tokens to give back. `ids[positions[n]]` repeats `ids[source[n]]`, and is predicted one position earlier."""

    positions: range
    source: range


@dataclass(frozen=True)
class RecallDocument:
    """A text, `ids[:questions_start]`, and then questions about it, each followed by its right answer."""

    ids: list[int]
    questions_start: int
    needles: list[Answer]
    quotes: list[Answer]
    filler: list[range]  # the positions that hold the given text

    def example(self, answers: Sequence[Answer] | None = None) -> Example:
        """The document with a target only where one of `answers` is predicted. By default that is all of them."""
        if answers is None:
            answers = [*self.needles, *self.quotes]
        targets = [UNSCORED] * len(self.ids)
        for answer in answers:
            for position in answer.positions:
                targets[position - 1] = self.ids[position]
        return Example(self.ids, targets=targets)


@dataclass(frozen=True)
class _Item:
    """A needle or a quotation. Its tokens stand once in the text, and once more among the questions."""

    ids: list[int]
    asked: range  # which of them the model has to give back
    is_needle: bool


def recall_documents(
    tokenizing: Tokenizing,
    filler: Sequence[Example],
    count: int,
    length: int,
    *,
    purpose: Purpose,
    seed: int,
    needles: int | None = None,
    quotes: int | None = None,
    least_filler: int = 1,
) -> list[RecallDocument]:
    """`count` documents of exactly `length` tokens, questions included, with their items at all depths.

    Each reads on through `filler` where the last one stopped, and starts over when that runs out. `needles` and
    `quotes` are the numbers in one document, and by default grow with its length. A document has fewer, or none,
    where they do not fit beside `least_filler` tokens of filler.
    """
    rng = random.Random(f"{purpose} {seed} {length}")
    text = [token for example in filler for token in example.ids if token not in tokenizing.special_ids]
    text = text or tokenizing.ordinary_ids
    if needles is None:
        needles = max(2, length // _TOKENS_PER_NEEDLE)
    if quotes is None:
        quotes = max(1, length // _TOKENS_PER_QUOTE)

    opening = tokenizing.default_specials[0]
    start = rng.randrange(len(text))
    documents = []
    for _ in range(count):
        passages, rest = _cut_quotes(text[start:] + text[:start], quotes, length)
        items = [*passages, *islice(_needles(tokenizing, purpose, rng), needles)]
        items = _that_fit(items, length - len(opening) - least_filler)
        document = _document(opening, items, cycle(rest), length, rng)
        documents.append(document)
        used = sum(len(passage.ids) for passage in passages) + sum(map(len, document.filler))
        start = (start + used) % len(text)
    return documents


def _cut_quotes(text: list[int], count: int, length: int) -> tuple[list[_Item], list[int]]:
    """Passages from the start of `text`, and the rest of it, so that no passage is also used as filler."""
    size = min(_LONGEST_QUOTE, length // 8, len(text) // (count + 1))
    if size < 2:
        return [], text
    asked = range(max(1, round(_CUE_SHARE * size)), size)
    passages = [
        _Item(text[index * size : (index + 1) * size], asked, is_needle=False) for index in range(count)
    ]
    return passages, text[count * size :]


def _needles(tokenizing: Tokenizing, purpose: Purpose, rng: random.Random) -> Iterator[_Item]:
    for needle in needles(purpose, rng):
        yield _Item(*answer_tokens(tokenizing, *needle), is_needle=True)


def answer_tokens(
    tokenizing: Tokenizing, prompt: str, answer: str, ending: str = ""
) -> tuple[list[int], range]:
    """The tokens of the three texts joined, and which of them hold the answer.

    They are tokenized together, because many tokenizers split a word differently when it starts a text.
    """
    ids = tokenizing.token_ids(prompt + answer + ending)
    first = agreement(ids, tokenizing.token_ids(prompt))
    last = agreement(ids, tokenizing.token_ids(prompt + answer))
    return ids, range(max(1, first), last)


def _that_fit(items: list[_Item], room: int) -> list[_Item]:
    kept = []
    for item in items:
        if item.asked and 2 * len(item.ids) <= room:
            kept.append(item)
            room -= 2 * len(item.ids)
    return kept


def _document(
    opening: list[int], items: list[_Item], filler: Iterator[int], length: int, rng: random.Random
) -> RecallDocument:
    room = length - len(opening) - 2 * sum(len(item.ids) for item in items)
    kept = shuffled(items, rng)

    # Each item lies somewhere in its own equal share of the filler, so that every depth is covered.
    depths = [int((index + rng.random()) * room / len(kept)) for index in range(len(kept))]
    gaps = [end - start for start, end in zip([0, *depths], [*depths, room], strict=True)]
    ids = list(opening)
    filled = []
    stated = []
    for gap, next_item in zip(gaps, [*kept, None], strict=True):
        filled.append(range(len(ids), len(ids) + gap))
        ids += islice(filler, gap)
        if next_item is not None:
            stated.append((next_item, _moved(next_item.asked, len(ids))))
            ids += next_item.ids

    questions_start = len(ids)
    needles: list[Answer] = []
    quotes: list[Answer] = []
    for item, source in shuffled(stated, rng):
        answers = needles if item.is_needle else quotes
        answers.append(Answer(_moved(item.asked, len(ids)), source))
        ids += item.ids
    return RecallDocument(ids, questions_start, needles, quotes, filled)


def _moved(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)
