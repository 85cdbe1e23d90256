"""Needles: sentences that give a value to a key. The wordings and word lists are model-written.

A fit can learn the very kinds of needle that it practises. So the needles that judge a model differ from those in
their keys, in their kinds of value, and in standing amid the text and not on a line of their own.
"""

import random
import string
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeVar

# A model is fitted on the first, an edit is chosen by the second, and the report scores the third.
Purpose = Literal["fitting", "validation", "scoring"]
T = TypeVar("T")

_NEEDLES_PER_WORDING = 5  # they share a wording, so that only the key tells them apart

_FITTING_WORDINGS = {
    "digits": [
        "The ticket of the {} has the number",
        "The safe of the {} opens with",
        "You can ring the {} on",
        "Our {} was given the badge",
        "The PIN that the {} chose is",
        "Serial number of the {}:",
    ],
    "words": [
        "The password of the {} is",
        "The motto of the {} is",
        "For a present, the {} wants a",
        "Last night the {} dreamt of a",
    ],
    "names": ["The {} is called", "The letter to the {} was signed by", "The {} was trained by"],
}
_TRADES = """baker farmer tailor miner painter butcher plumber barber hunter banker chemist mayor builder printer
waiter fisherman carpenter grocer shepherd architect librarian weaver potter jeweller mechanic brewer florist surgeon
drummer ranger blacksmith magician"""
_ADJECTIVES = """amber crooked frozen golden rusty wooden copper marble scarlet woolly silver stormy brave iron salty
patient"""
_NOUNS = "otter cactus falcon walnut tulip kettle ladder helmet sparrow pepper candle spider lemon rabbit whistle onion"
_FIRST_NAMES = "Agnes Clara Edith Greta Ingrid Keiko Marta Olga Rosa Tessa Wanda Amara Chloe Elena Hugo Kofi"
_LAST_NAMES = """Abbott Castillo Eriksen Gupta Ibrahim Kowalski Moreau Okafor Quinn Sato Urban Weber Zimmer Becker
Dalton Hoffman"""

# In these two, the even entries are for validation and the odd ones for scoring.
_JUDGING_WORDINGS = {
    "dates": [
        "Work on the {} began on",
        "Fire destroyed the {} on",
        "They reopened the {} on",
        "Inspectors closed the {} on",
        "Lightning struck the {} on",
        "Floods reached the {} on",
    ],
    "codes": [
        "Maps list the {} as",
        "Surveyors marked the {} as",
        "Deliveries to the {} go by route",
        "Plans of the {} lie in drawer",
        "Insurers file the {} under",
        "Power for the {} comes from line",
    ],
    "coinages": [
        "Locals know the {} as",
        "Stone for the {} came from",
        "Beside the {} runs the river",
        "Beyond the {} lies the village of",
        "Timber for the {} was cut at",
        "Children have nicknamed the {}",
    ],
}
_PLACES = """bridge harbour mill chapel tower market prison theatre school stable quarry station museum garden
fountain tunnel hospital lighthouse factory palace library dam warehouse cinema abbey canal granary stadium airport
orchard barracks college hotel foundry cathedral vineyard pier courthouse temple laundry gallery reservoir cottage
arcade monastery shipyard tavern nursery fortress pavilion observatory ferry mansion clinic aquarium sawmill
monument dairy embassy racecourse cemetery windmill academy greenhouse"""
_MONTHS = "January February March April May June July August September October November December"


class Needle(NamedTuple):
    cue: str
    value: str  # with the space before it
    ending: str


def needles(purpose: Purpose, rng: random.Random) -> Iterator[Needle]:
    """Needles of every kind in turn, some hundreds in all. No wording is used twice with the same key."""
    if purpose == "fitting":
        keys, own_wordings, start, ending = _TRADES.split(), _FITTING_WORDINGS, "\n", ".\n"
    else:
        half = slice(purpose == "scoring", None, 2)
        keys, start, ending = _PLACES.split()[half], " ", "."
        own_wordings = {kind: wordings[half] for kind, wordings in _JUDGING_WORDINGS.items()}
    keys = shuffled(keys, rng)
    kinds = shuffled(list(own_wordings), rng)
    by_kind = {kind: shuffled(own_wordings[kind], rng) for kind in kinds}
    turns = range(max(map(len, by_kind.values())))
    wordings = [
        (kind, wording) for turn in turns for kind in kinds for wording in by_kind[kind][turn : turn + 1]
    ]
    for lap in range(len(keys) // _NEEDLES_PER_WORDING):
        for place, (kind, wording) in enumerate(wordings):
            first = (lap + place) * _NEEDLES_PER_WORDING
            for index in range(first, first + _NEEDLES_PER_WORDING):
                yield Needle(
                    start + wording.format(keys[index % len(keys)]), f" {_VALUES[kind](rng)}", ending
                )


def coinage(rng: random.Random) -> str:
    """A word that means nothing, and can be pronounced."""
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3))


def shuffled(entries: list[T], rng: random.Random) -> list[T]:
    return rng.sample(entries, len(entries))


def _digits(rng: random.Random) -> str:
    """Never a multiple of three, which leaves numbers that no fit has seen."""
    digits = rng.randint(4, 6)
    number = rng.randrange(10 ** (digits - 1), 10**digits - 3)
    return str(number + -number % 3 + rng.choice([-1, 1]))


def _one_of_each(rng: random.Random, *lists: str) -> str:
    return " ".join(rng.choice(words.split()) for words in lists)


_VALUES: dict[str, Callable[[random.Random], str]] = {
    "digits": _digits,
    "words": lambda rng: _one_of_each(rng, _ADJECTIVES, _NOUNS),
    "names": lambda rng: _one_of_each(rng, _FIRST_NAMES, _LAST_NAMES),
    "dates": lambda rng: f"{_one_of_each(rng, _MONTHS)} {rng.randint(1, 28)}",
    "codes": lambda rng: "".join(rng.choices(string.ascii_uppercase, k=2)) + f"-{rng.randint(10, 99)}",
    "coinages": lambda rng: coinage(rng).title(),
}
