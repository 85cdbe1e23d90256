"""CoNLL-U treebanks, as words with their governors and their places in the surface sentence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import NamedTuple

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import check_record_size, file_name, read_lines

_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


@dataclass(frozen=True)
class Sentence:
    """`governors` index `words` from 0, with -1 for the root. `spans` are the words' characters in `text`."""

    words: tuple[str, ...]
    governors: tuple[int, ...]
    relations: tuple[str, ...]
    text: str
    spans: tuple[tuple[int, int], ...]


class _Token(NamedTuple):
    """A word, or a multiword token that stands for the words `first` to `last`."""

    where: str
    first: int
    last: int
    form: str
    head: int | None
    relation: str
    space_after: bool


def read_treebank(path: Path) -> Iterator[Sentence]:
    found = False
    for tokens in _sentences(read_lines(path), file_name(path)):
        words = [token for token in tokens if token.first == token.last]
        governors = tuple(_governor(word, len(words)) for word in words)
        text, spans = _surface(tokens)
        found = True
        yield Sentence(tuple(w.form for w in words), governors, tuple(w.relation for w in words), text, spans)
    if not found:
        raise ManyheadsError(f"{file_name(path)} holds no sentences; give a CoNLL-U treebank")


def sentence_texts(lines: Iterable[str], name: str) -> Iterator[tuple[str, str]]:
    """Each sentence's place in the file and its text. These need no parse."""
    for tokens in _sentences(lines, name):
        yield tokens[0].where, _surface(tokens)[0]


def _sentences(lines: Iterable[str], name: str) -> Iterator[list[_Token]]:
    tokens: list[_Token] = []
    words = size = 0
    for number, line in enumerate(chain(lines, [""]), start=1):
        where = f"{name} line {number}"
        if not line.strip():
            for token in tokens:
                if token.last > words:
                    raise ManyheadsError(f"{token.where} covers words that its sentence lacks; add them")
            if tokens:
                yield tokens
            tokens, words, size = [], 0, 0
        elif not line.lstrip().startswith("#") and (parsed := _token(line, where)):
            if parsed.first != words + 1:
                raise ManyheadsError(
                    f"{where} has word {parsed.first} where word {words + 1} is due; "
                    "number each sentence from 1, and leave an empty line between sentences"
                )
            size += len(line)
            check_record_size(size, f"the sentence at {where}")
            tokens.append(parsed)
            words += parsed.first == parsed.last


def _token(line: str, where: str) -> _Token | None:
    """None for an empty node, which is no part of the text."""
    from conllu.exceptions import ParseException
    from conllu.parser import parse_dict_value, parse_id_value, parse_int_value

    # The library's own line parser lets missing fields pass, and splits at double spaces too.
    cells = [cell.strip(" ") for cell in line.strip().split("\t")]
    if len(cells) != len(_FIELDS):
        raise ManyheadsError(
            f"{where} has {len(cells)} tab-separated fields; a CoNLL-U word has {len(_FIELDS)}, with _ for "
            "those that are empty"
        )
    fields = dict(zip(_FIELDS, cells, strict=True))
    try:
        index, head = parse_id_value(fields["id"]), parse_int_value(fields["head"])
    except (ParseException, ValueError) as error:
        raise ManyheadsError(f"{where}: {error} Correct its ID or HEAD field") from None
    if index is None or not fields["form"]:
        raise ManyheadsError(f"{where} lacks its ID or FORM field; fill it in")
    first, kind, last = (index, "", index) if isinstance(index, int) else index
    if kind == "-" and last <= first:
        raise ManyheadsError(f"{where} has the ID {fields['id']}; a range must cover two words or more")
    if kind == ".":
        return None
    space_after = (parse_dict_value(fields["misc"]) or {}).get("SpaceAfter") != "No"
    return _Token(where, first, last, fields["form"], head, fields["deprel"], space_after)


def _governor(word: _Token, length: int) -> int:
    if word.head is None or word.relation in ("", "_"):
        raise ManyheadsError(f"{word.where} has no HEAD or no DEPREL; give a treebank with dependencies")
    if not 0 <= word.head <= length or word.head == word.first:
        raise ManyheadsError(
            f"{word.where} has HEAD {word.head}; it must be 0 or another of the sentence's {length} words"
        )
    return word.head - 1


def _surface(tokens: list[_Token]) -> tuple[str, tuple[tuple[int, int], ...]]:
    words = [token.form for token in tokens if token.first == token.last]
    text = ""
    spans: list[tuple[int, int]] = []
    for token in tokens:
        if token.first <= len(spans):
            continue  # A word of the multiword token before it.
        parts = words[token.first - 1 : token.last]
        if "".join(parts) == token.form:
            spans += pairwise(accumulate(map(len, parts), initial=len(text)))
        else:
            spans += [(len(text), len(text) + len(token.form))] * len(parts)
        text += token.form + " " * token.space_after
    return text[: spans[-1][1]], tuple(spans)
