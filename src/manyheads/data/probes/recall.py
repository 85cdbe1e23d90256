"""Documents that state things once and ask for them at the end: needles, and passages to quote.

A needle is a sentence that gives a value to a key. Its question is the same sentence again, so the model has to
complete it with the value. A quotation repeats the start of an earlier passage, and the model has to go on with it.
The wordings and word lists are model-written.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Literal, TypeVar

from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import UNSCORED, Example

# The two purposes share no wording, key or value, so that an edit is never scored on what it was fitted on.
Purpose = Literal["fitting", "scoring"]
T = TypeVar("T")

_TOKENS_PER_NEEDLE = 96
_TOKENS_PER_QUOTE = 512
_LONGEST_QUOTE = 48
_CUE_SHARE = 1 / 6  # of a quotation, which is given and not asked for
# Needles share a wording, so that only the key tells them apart.
_NEEDLES_PER_WORDING = 5

# In every list, the even entries are for fitting and the odd ones for scoring.
_WORDINGS = {
    "digits": [
        "The ticket of the {} has the number",
        "The {} lives at house number",
        "The safe of the {} opens with",
        "The parcel for the {} is numbered",
        "You can ring the {} on",
        "The account of the {} ends in",
        "Our {} was given the badge",
        "The invoice from the {} came to",
        "The PIN that the {} chose is",
        "The {} drives van number",
        "Serial number of the {}:",
        "The {} keeps locker",
    ],
    "words": [
        "The password of the {} is",
        "The {} named the boat",
        "The motto of the {} is",
        "The {} owns an inn called the",
        "For a present, the {} wants a",
        "The call sign of the {} is",
        "Last night the {} dreamt of a",
        "The {} painted a picture of a",
    ],
    "names": [
        "The {} is called",
        "The {} is married to",
        "The letter to the {} was signed by",
        "The best friend of the {} is",
        "The {} was trained by",
        "The {} rents a room from",
    ],
}
_KEYS = """baker pilot farmer nurse tailor judge miner sailor painter dentist butcher teacher plumber singer barber
driver hunter lawyer banker gardener chemist porter mayor poet builder dancer printer soldier waiter doctor
fisherman editor carpenter actor grocer priest shepherd clerk architect cook librarian guard weaver coach potter
engineer jeweller captain mechanic student brewer author florist referee surgeon merchant drummer detective
ranger manager blacksmith reporter magician professor"""
_ADJECTIVES = """amber silent crooked velvet frozen hollow golden bitter rusty purple wooden gentle copper hungry
marble dusty scarlet narrow woolly clever silver lonely stormy yellow brave sleepy iron tiny salty crystal
patient wild"""
_NOUNS = """otter lantern cactus violin falcon pebble walnut anchor tulip badger kettle comet ladder turtle helmet
meadow sparrow barrel pepper dolphin candle wagon spider mirror lemon hammer rabbit castle whistle feather onion
tiger"""
_FIRST_NAMES = """Agnes Boris Clara Diego Edith Felix Greta Hassan Ingrid Jonas Keiko Lucas Marta Nikolai Olga Pedro
Rosa Samir Tessa Victor Wanda Yusuf Amara Bruno Chloe Dmitri Elena Farid Hugo Irene Kofi Leila"""
_LAST_NAMES = """Abbott Brandt Castillo Duval Eriksen Fischer Gupta Horvath Ibrahim Jensen Kowalski Lindgren Moreau
Novak Okafor Petrov Quinn Romano Sato Tanaka Urban Vargas Weber Young Zimmer Acosta Becker Chen Dalton Ferrari
Hoffman Larsen"""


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
    """Needles of every kind in turn. No wording is used twice with the same key."""
    keys = _shuffled(_own(_KEYS.split(), purpose), rng)
    kinds = _shuffled(list(_WORDINGS), rng)
    wordings = {kind: _shuffled(_own(_WORDINGS[kind], purpose), rng) for kind in kinds}
    next_key = cycle(keys)
    for turn in range(max(map(len, wordings.values()))):
        for kind in kinds:
            for wording in wordings[kind][turn : turn + 1]:
                for key in islice(next_key, _NEEDLES_PER_WORDING):
                    yield _needle(tokenizing, wording.format(key), _value(kind, purpose, rng))


def _value(kind: str, purpose: Purpose, rng: random.Random) -> str:
    if kind == "digits":
        digits = rng.randint(4, 6)
        number = rng.randrange(10 ** (digits - 1), 10**digits - 3)
        # Multiples of three are for scoring. That leaves every digit possible at every place, for both purposes.
        multiple = number + -number % 3
        return str(multiple if purpose == "scoring" else multiple + rng.choice([-1, 1]))
    lists = (_ADJECTIVES, _NOUNS) if kind == "words" else (_FIRST_NAMES, _LAST_NAMES)
    return " ".join(rng.choice(_own(words.split(), purpose)) for words in lists)


def _needle(tokenizing: Tokenizing, cue: str, value: str) -> _Item:
    ids, asked = answer_tokens(tokenizing, f"\n{cue}", f" {value}", ".\n")
    return _Item(ids, asked, is_needle=True)


def answer_tokens(
    tokenizing: Tokenizing, prompt: str, answer: str, ending: str = ""
) -> tuple[list[int], range]:
    """The tokens of the three texts joined, and which of them hold the answer.

    They are tokenized together, because many tokenizers split a word differently when it starts a text.
    """
    ids = tokenizing.token_ids(prompt + answer + ending)
    first = _shared_start(ids, tokenizing.token_ids(prompt))
    last = _shared_start(ids, tokenizing.token_ids(prompt + answer))
    return ids, range(max(1, first), last)


def _shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    for index, (token, other_token) in enumerate(zip(one, other, strict=False)):
        if token != other_token:
            return index
    return min(len(one), len(other))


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
    kept = _shuffled(items, rng)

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
    for item, source in _shuffled(stated, rng):
        answers = needles if item.is_needle else quotes
        answers.append(Answer(_moved(item.asked, len(ids)), source))
        ids += item.ids
    return RecallDocument(ids, questions_start, needles, quotes, filled)


def _moved(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)


def _own(entries: list[str], purpose: Purpose) -> list[str]:
    return entries[::2] if purpose == "fitting" else entries[1::2]


def _shuffled(entries: list[T], rng: random.Random) -> list[T]:
    return rng.sample(entries, len(entries))
