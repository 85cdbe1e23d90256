"""English sentences grown from a small grammar, so that their parses and antecedents are true by construction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random

from manyheads.files.tables.coref import CorefExample
from manyheads.files.text.treebank import Sentence

_PEOPLE = [
    "teacher", "farmer", "doctor", "captain", "manager", "student", "driver", "artist", "officer", "nurse", "judge",
    "writer",
]  # fmt: skip
_THINGS = [
    "door", "letter", "table", "box", "window", "basket", "map", "clock", "boat", "bottle", "ticket", "wall",
]  # fmt: skip
_PLACES = [
    "house", "bridge", "market", "station", "garden", "church", "hotel", "school", "tower", "road", "shop", "gate",
]  # fmt: skip
_MATERIALS = ["glass", "paper", "steel", "stone", "plastic", "metal"]
_TOWN_PARTS = ["city", "village", "harbour", "hill", "river", "country"]
# In the order in which English stacks them.
_OF_PEOPLE = ("famous clever tired friendly", "tall little", "young old", "French German local")
_OF_THINGS = ("lovely strange dirty cheap", "large small heavy", "old new", "red green white")
_VERBS = [
    "painted", "moved", "cleaned", "found", "repaired", "sold", "checked", "bought", "dropped", "carried", "examined",
    "damaged",
]  # fmt: skip
_ADVERBS = ["quickly", "finally", "carefully", "probably", "already", "quietly"]
_PREPOSITIONS = ["near", "behind", "outside", "beside", "at"]
_AUXILIARIES = ((), (), ("has",), ("had",), ("would", "have"), ("might", "have"))

_WOMEN = [
    "Mary", "Anna", "Sarah", "Laura", "Alice", "Emma", "Helen", "Susan", "the queen", "the girl", "the woman",
]  # fmt: skip
_MEN = [
    "John", "Peter", "David", "James", "Paul", "Henry", "Robert", "George", "the king", "the boy", "the man",
]  # fmt: skip
_MEETINGS = (
    "{} met {} before {} left.",
    "{} called {} at noon, and {} was happy.",
    "When {} saw {}, {} smiled.",
    "After {} wrote to {} last week, {} went home.",
    "{} and {} talked until {} fell asleep.",
    "{} sat quietly next to {} while {} read.",
)


@dataclass(frozen=True)
class _Phrase:
    """A word with its dependents on either side. Without a relation it is there only to vary the distances."""

    word: str
    relation: str = ""
    before: Sequence["_Phrase"] = ()
    after: Sequence["_Phrase"] = ()

    def words(self, governor: "_Phrase | None" = None) -> Iterator[tuple["_Phrase", "_Phrase | None"]]:
        for dependent in self.before:
            yield from dependent.words(self)
        yield self, governor if self.relation else None
        for dependent in self.after:
            yield from dependent.words(self)


def parsed_sentences(count: int, rng: Random) -> list[Sentence]:
    return [_flattened(_clause(rng)) for _ in range(count)]


def pronoun_pairs(count: int, rng: Random) -> list[CorefExample]:
    """Each sentence comes with "he" and with "she", so a head that ignores the pronoun is right half the time."""
    examples = []
    for number in range(count):
        people = [(rng.choice(_WOMEN), "she"), (rng.choice(_MEN), "he")]
        if number // len(_MEETINGS) % 2 == 0:
            people.reverse()
        parts = _MEETINGS[number % len(_MEETINGS)].split("{}")
        for right, (_, pronoun) in enumerate(people):
            pieces = [parts[0], people[0][0], parts[1], people[1][0], parts[2], pronoun, parts[3]]
            ends = list(accumulate(map(len, pieces)))
            spans = list(zip(ends[0:6:2], ends[1:6:2], strict=True))
            examples.append(
                CorefExample(_capitalised("".join(pieces)), spans[2], spans[right], spans[1 - right])
            )
    return examples


def _clause(rng: Random) -> _Phrase:
    def location(relation: str, probability: float) -> list[_Phrase]:
        preposition = _Phrase(rng.choice(_PREPOSITIONS), "case")
        phrase = _noun(rng, _PLACES, _OF_THINGS, _TOWN_PARTS, relation, before=[preposition])
        return [phrase] if rng.random() < probability else []

    subject = _noun(rng, _PEOPLE, _OF_PEOPLE, _TOWN_PARTS, "nsubj", after=location("", 0.3))
    auxiliaries = [_Phrase(word, "aux") for word in rng.choice(_AUXILIARIES)]
    adverb = _Phrase(rng.choice(_ADVERBS), "advmod")
    has_adverb = rng.random() < 0.6
    slot = rng.randrange(3)
    fronted = location("obl", 0.25)
    after = [_noun(rng, _THINGS, _OF_THINGS, _MATERIALS, "obj")]
    if has_adverb:
        # After the first auxiliary, at the start of the sentence, or after the object.
        phrases, index = [(auxiliaries, 1), (fronted, 0), (after, 1)][slot]
        phrases.insert(index, adverb)
    return _Phrase(rng.choice(_VERBS), "", [*fronted, subject, *auxiliaries], [*after, _Phrase(".")])


def _noun(
    rng: Random,
    nouns: Sequence[str],
    adjectives: Sequence[str],
    compounds: Sequence[str],
    relation: str,
    before: Sequence[_Phrase] = (),
    after: Sequence[_Phrase] = (),
) -> _Phrase:
    if rng.random() < 0.35:
        first = _Phrase(rng.choice(("my", "his", "her", "their", "our", "your")), "nmod:poss")
    else:
        first = _Phrase(rng.choice(("the", "the", "this", "that", "another")), "det")
    kinds = sorted(rng.sample(range(len(adjectives)), rng.choice((0, 0, 0, 1, 1, 2, 3))))
    described = [_Phrase(rng.choice(adjectives[kind].split()), "amod") for kind in kinds]
    compound = _Phrase(rng.choice(compounds))
    if rng.random() < 0.25:
        described.append(compound)
    return _Phrase(rng.choice(nouns), relation, [*before, first, *described], after)


def _flattened(root: _Phrase) -> Sentence:
    phrases, governors = zip(*root.words(), strict=True)
    indices = {id(phrase): index for index, phrase in enumerate(phrases)}
    text = ""
    spans = []
    for phrase in phrases:
        text += f" {phrase.word}" if text and phrase.word != "." else phrase.word
        spans.append((len(text) - len(phrase.word), len(text)))
    text = _capitalised(text)
    return Sentence(
        tuple(text[start:end] for start, end in spans),
        tuple(indices.get(id(governor), -1) for governor in governors),
        tuple(phrase.relation for phrase in phrases),
        text,
        tuple(spans),
    )


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
