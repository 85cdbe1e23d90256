"""Probes with one right answer each: nested brackets, indirect objects and ordered series."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from manyheads.data.tokenizing import Encoded, Tokenizing

_FILLERS = [
    "cat", "red", "town", "old", "work", "day", "line", "water", "house", "time", "book", "road", "hand", "light",
]  # fmt: skip
_NAMES = [
    "John", "Mary", "Tom", "James", "Dan", "Paul", "Sarah", "Alice", "Bob", "Kate", "Mark", "Anna", "David", "Laura",
    "Peter", "Emma", "Jack", "Sam", "Henry", "Susan",
]  # fmt: skip
_IOI_TEMPLATES = (
    "When {} and {} went to the market, {} gave a coin to",
    "After {} and {} left, {} sent a long letter to",
    "Then {} and {} had lunch, and {} passed the salt to",
    "While {} and {} were working at the farm, {} handed it to",
    "As soon as {} and {} got home, {} showed the map to",
    "Yesterday {} met {} in town. Later {} offered a ride to",
)
_SERIES = (
    " ".join(map(str, range(1, 21))),
    "one two three four five six seven eight nine ten eleven twelve",
    "first second third fourth fifth sixth seventh eighth ninth tenth",
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "January February March April May June July August September October November December",
    "A B C D E F G H I J K L",
)
_SUCCESSOR_TEMPLATES = (
    "Take {}, {},",
    "After {} and {} comes",
    "It went {}, then {}, and then",
    "First {}, then {}, and after that",
)
_FEWEST_NAMES = 4
_SHORTEST_SERIES = 6


@dataclass(frozen=True)
class BracketProbe:
    encoded: Encoded
    pairs: list[tuple[int, int]]  # the positions of each opening bracket and its closing one


@dataclass(frozen=True)
class IOIProbe:
    """A prompt that ends where the indirect object is due. Names are the tokens at these positions."""

    encoded: Encoded
    right: int
    wrong: int  # the subject's first mention


@dataclass(frozen=True)
class SuccessorProbe:
    """Two items of a series, after which the next is due."""

    encoded: Encoded
    latest: int  # the position of the second
    series: list[int]  # its tokens
    due: int  # an index into the series


def fits(tokenizing: Tokenizing, encoded: Encoded) -> bool:
    """Whether the model can read a probe, and its tokens can be told from its characters."""
    return (
        len(encoded.ids) <= tokenizing.hooked.context
        and tokenizing.tokenizer.unk_token_id not in encoded.ids[len(tokenizing.probe_specials[0]) : -1]
        and any(end for _, end in encoded.spans)
    )


def bracket_probes(tokenizing: Tokenizing, count: int, rng: Random) -> list[BracketProbe]:
    """A probe has one kind of bracket, so that only depth can tell which opening one is meant."""
    probes = []
    for number in range(count):
        opening, closing = "[]" if number % 3 == 2 else "()"
        unclosed: list[int] = []
        text = rng.choice(_FILLERS)
        pairs = []
        left = 5
        while left or unclosed:
            if left and (not unclosed or rng.random() < 1 - len(unclosed) / 4):
                unclosed.append(len(text) + 1)
                text += f" {opening}{' '.join(rng.sample(_FILLERS, rng.randint(1, 6)))}"
                left -= 1
            else:
                pairs.append((unclosed.pop(), len(text)))
                text += f"{closing} {' '.join(rng.sample(_FILLERS, rng.randint(1, 2)))}"
        encoded = tokenizing.encode(text)
        indices = [[encoded.covering(start, start + 1) for start in pair] for pair in pairs]
        if fits(tokenizing, encoded) and all(first and second for first, second in indices):
            probes.append(BracketProbe(encoded, [(first[-1], second[-1]) for first, second in indices]))
    return probes


def ioi_probes(tokenizing: Tokenizing, count: int, rng: Random, ending: str = "") -> list[IOIProbe]:
    """Each pair of names plays both parts (Wang et al. 2022). None, if the tokenizer splits nearly all names."""
    names = [name for name in _NAMES if _token(tokenizing, name) is not None]
    probes = []
    for number in range(count // 2 if len(names) >= _FEWEST_NAMES else 0):
        pair = rng.sample(names, 2)
        for giver in range(2):
            text = _IOI_TEMPLATES[number % len(_IOI_TEMPLATES)].format(*pair, pair[giver]) + ending
            encoded = tokenizing.encode(text)
            if fits(tokenizing, encoded):
                first, second = (_position(encoded, text.index(f" {name} ") + len(name)) for name in pair)
                probes.append(IOIProbe(encoded, *((first, second) if giver else (second, first))))
    return probes


def successor_probes(tokenizing: Tokenizing, per_series: int, rng: Random) -> list[SuccessorProbe]:
    """`per_series` probes from every series that begins with enough whole tokens."""
    probes: list[SuccessorProbe] = []
    for line in _SERIES:
        words = line.split()
        series = _whole_tokens(tokenizing, words)
        dues = range(2, len(series)) if len(series) >= _SHORTEST_SERIES else range(0)
        for due in rng.sample(dues, min(per_series, len(dues))):
            template = _SUCCESSOR_TEMPLATES[len(probes) % len(_SUCCESSOR_TEMPLATES)]
            encoded = tokenizing.encode(template.format(*words[due - 2 : due]))
            if fits(tokenizing, encoded):
                end = len(encoded.text) - len(template.rpartition("{}")[2])
                probes.append(SuccessorProbe(encoded, _position(encoded, end - 1), series, due))
    return probes


def _whole_tokens(tokenizing: Tokenizing, words: Sequence[str]) -> list[int]:
    tokens = []
    for word in words:
        token = _token(tokenizing, word)
        if token is None:
            break
        tokens.append(token)
    return tokens


def _token(tokenizing: Tokenizing, word: str) -> int | None:
    """The word's token in the middle of a sentence, if it has one to itself."""
    added = tokenizing.token_ids(f"to {word}")[len(tokenizing.token_ids("to")) :]
    return added[0] if len(added) == 1 and added[0] not in tokenizing.special_ids else None


def _position(encoded: Encoded, character: int) -> int:
    return encoded.covering(character, character + 1)[-1]
