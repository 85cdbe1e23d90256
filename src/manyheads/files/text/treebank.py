"""CoNLL-U treebanks, as words with their governors and their places in the surface sentence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import Any

from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELD_PARSERS, DEFAULT_FIELDS, parse_line

from manyheads.errors import ManyheadsError
from manyheads.files.text.decoding import check_record_size, decode, file_name, open_bytes, whole_lines

# Nothing here uses these fields, and parsing them takes most of the time.
_PARSERS = DEFAULT_FIELD_PARSERS | dict.fromkeys(("feats", "deps"), lambda fields, index: None)

Token = dict[str, Any]
"""A line as `conllu` parses it, with `where` it stands and the numbers of the `words` that it covers."""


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
    tokens = None
    with open_bytes(path) as stream:
        for tokens in parse_sentences(whole_lines(decode(stream, name, encoding, notes), name), name):
            words = [token for token in tokens if isinstance(token["id"], int)]
            yield Sentence(
                tuple(word["form"] for word in words),
                tuple(_governor(word, len(words)) for word in words),
                tuple(word["deprel"] for word in words),
                *surface_text(tokens),
            )
    if tokens is None:
        raise ManyheadsError(f"{name} holds no sentences; give a CoNLL-U treebank")


def parse_sentences(lines: Iterable[str], name: str) -> Iterator[list[Token]]:
    for _, paragraph in groupby(enumerate(lines, start=1), lambda numbered: numbered[1].isspace()):
        tokens = []
        size = 0
        due = 1
        for number, line in paragraph:
            where = f"{name} line {number}"
            check_record_size(size := size + len(line), f"the sentence at {where}")
            # An empty node, such as 8.1, is no part of the text.
            if line.isspace() or line.lstrip().startswith("#") or "." in line.split()[0]:
                continue
            tokens.append(_token(line, where, due))
            due += isinstance(tokens[-1]["id"], int)
        if beyond := [token for token in tokens if token["words"][-1] >= due]:
            raise ManyheadsError(f"{beyond[0]['where']}: a range covers words that its sentence lacks")
        if tokens:
            yield tokens


def _token(line: str, where: str, due: int) -> Token:
    try:
        token = parse_line(line.strip(), DEFAULT_FIELDS, _PARSERS)
    except ParseException as error:
        raise ManyheadsError(f"{where} is not CoNLL-U ({error}); give 10 tab-separated fields") from None
    if "misc" not in token or not token["form"]:
        raise ManyheadsError(f"{where} lacks some of CoNLL-U's 10 fields; write _ for an empty one")
    first, *_, last = token["id"] if isinstance(token["id"], tuple) else [token["id"]] * 2
    if first != due:
        raise ManyheadsError(
            f"{where} has word {first} where word {due} is due; "
            "number each sentence from 1, and leave an empty line between sentences"
        )
    return {**token, "where": where, "words": range(first, last + 1)}


def _governor(word: Token, length: int) -> int:
    head = word["head"]
    if head is None or word["deprel"] in ("", "_"):
        raise ManyheadsError(f"{word['where']} has no HEAD or no DEPREL; give a treebank with dependencies")
    if not 0 <= head <= length or head == word["id"]:
        raise ManyheadsError(f"{word['where']} has HEAD {head}; it must be 0 or another word's number")
    return head - 1


def surface_text(tokens: list[Token]) -> tuple[str, tuple[tuple[int, int], ...]]:
    """The sentence as it is written, and each word's span in it."""
    forms = {token["id"]: token["form"] for token in tokens}
    text = ""
    spans: list[tuple[int, int]] = []
    for token in tokens:
        if token["words"][0] <= len(spans):
            continue  # A word of the multiword token before it.
        parts = [forms[number] for number in token["words"]]
        if "".join(parts) == token["form"]:
            spans += pairwise(accumulate(map(len, parts), initial=len(text)))
        else:
            spans += [(len(text), len(text) + len(token["form"]))] * len(parts)
        text += token["form"] + ("" if (token["misc"] or {}).get("SpaceAfter") == "No" else " ")
    return text.removesuffix(" "), tuple(spans)
