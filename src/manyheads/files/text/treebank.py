"""CoNLL-U treebanks, as words with their governors and their places in the surface sentence."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, TextIO, cast

from manyheads.errors import ManyheadsError
from manyheads.files.text.decoding import check_record_size, decode, file_name, read_bytes, split_lines

_FIELDS = 10
Token = dict[str, Any]
"""A line as `conllu` parses it. Its id is a word's number, or `(first, "-", last)` for a multiword token."""


@dataclass(frozen=True)
class Sentence:
    """`governors` index `words` from 0, with -1 for the root. `spans` are the words' characters in `text`."""

    words: tuple[str, ...]
    governors: tuple[int, ...]
    relations: tuple[str, ...]
    text: str
    spans: tuple[tuple[int, int], ...]


def read_treebank(
    path: Path, *, encoding: str | None = None, notes: list[str] | None = None
) -> Iterator[Sentence]:
    name = file_name(path)
    found = False
    for tokens in _parse(split_lines(decode(read_bytes(path), name, encoding, notes), name), name):
        found = True
        words = _words(tokens)
        text, spans = _surface(tokens)
        yield Sentence(
            words=tuple(word["form"] for word in words),
            governors=tuple(_governor(word, len(words)) for word in words),
            relations=tuple(word["deprel"] for word in words),
            text=text,
            spans=spans,
        )
    if not found:
        raise ManyheadsError(f"{name} holds no sentences; give a CoNLL-U treebank")


def sentence_texts(lines: Iterable[str], name: str) -> Iterator[tuple[str, str]]:
    """Each sentence's place in the file and its text. These need no dependencies."""
    for tokens in _parse(lines, name):
        text, _ = _surface(tokens)
        yield tokens[0]["where"], text


class _NumberedLines(io.IOBase):
    """Lines as the open file that `conllu` wants. `places` says where the current sentence's tokens stand."""

    read: Any = None  # conllu checks for this attribute, and only iterates.

    def __init__(self, lines: Iterable[str], name: str) -> None:
        self._lines = enumerate(lines, start=1)
        self._name = name
        self._size = 0
        self.places: list[str] = []

    def __next__(self) -> Any:
        number, line = next(self._lines)
        self._size = self._size + len(line) if line.strip() else 0
        check_record_size(self._size, f"the sentence at {self._name} line {number}")
        if line.strip() and not line.lstrip().startswith("#"):
            self.places.append(f"{self._name} line {number}")
        return line


def _parse(lines: Iterable[str], name: str) -> Iterator[list[Token]]:
    import conllu
    from conllu.exceptions import ParseException

    file = _NumberedLines(lines, name)
    # Nothing here uses these fields, and parsing them takes most of the time.
    unparsed = dict.fromkeys(("feats", "deps"), lambda fields, index: None)
    try:
        for sentence in conllu.parse_incr(cast(TextIO, file), field_parsers=unparsed):
            tokens = [{**token, "where": where} for token, where in zip(sentence, file.places, strict=True)]
            file.places = []
            # An empty node, such as 8.1, is no part of the text.
            tokens = [token for token in tokens if not isinstance(token["id"], tuple) or "-" in token["id"]]
            _check_numbering(tokens)
            if tokens:
                yield tokens
    except ParseException as error:
        raise ManyheadsError(
            f"the sentence at {file.places[0]} is not CoNLL-U ({error}); give {_FIELDS} tab-separated fields a word"
        ) from None


def _check_numbering(tokens: list[Token]) -> None:
    length = len(_words(tokens))
    due = 1
    for token in tokens:
        where = token["where"]
        if "misc" not in token or not token["form"]:
            raise ManyheadsError(
                f"{where} lacks some of CoNLL-U's {_FIELDS} fields; write _ for an empty one"
            )
        first, last = _word_range(token)
        if first != due:
            raise ManyheadsError(
                f"{where} has word {first} where word {due} is due; "
                "number each sentence from 1, and leave an empty line between sentences"
            )
        if isinstance(token["id"], int):
            due += 1
        elif not first < last <= length:
            raise ManyheadsError(
                f"{where} has the ID {first}-{last}; a range covers two or more of the words"
            )


def _words(tokens: list[Token]) -> list[Token]:
    return [token for token in tokens if isinstance(token["id"], int)]


def _word_range(token: Token) -> tuple[int, int]:
    if isinstance(token["id"], tuple):
        return token["id"][0], token["id"][2]
    return token["id"], token["id"]


def _governor(word: Token, length: int) -> int:
    head = word["head"]
    if head is None or word["deprel"] in ("", "_"):
        raise ManyheadsError(f"{word['where']} has no HEAD or no DEPREL; give a treebank with dependencies")
    if not 0 <= head <= length or head == word["id"]:
        raise ManyheadsError(
            f"{word['where']} has HEAD {head}; it must be 0 or another of the sentence's {length} words"
        )
    return head - 1


def _surface(tokens: list[Token]) -> tuple[str, tuple[tuple[int, int], ...]]:
    forms = [word["form"] for word in _words(tokens)]
    text = ""
    spans: list[tuple[int, int]] = []
    for token in tokens:
        first, last = _word_range(token)
        if first <= len(spans):
            continue  # A word of the multiword token before it.
        parts = forms[first - 1 : last]
        if "".join(parts) == token["form"]:
            spans += pairwise(accumulate(map(len, parts), initial=len(text)))
        else:
            spans += [(len(text), len(text) + len(token["form"]))] * len(parts)
        text += token["form"]
        if (token["misc"] or {}).get("SpaceAfter") != "No":
            text += " "
    return text.removesuffix(" "), tuple(spans)
