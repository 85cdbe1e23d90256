"""Which of a table's columns hold the text, its pair, the target and the label."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

from manyheads.errors import ManyheadsError
from manyheads.files.rows import find_column, is_blank, list_names, plain_name


@dataclass(frozen=True)
class Columns:
    """The names given by --column, --pair-column, --target-column and --label-column."""

    text: str | None = None
    pair: str | None = None
    target: str | None = None
    label: str | None = None


def _name_pairs(names: str) -> list[list[str]]:
    return [pair.split("+") for pair in names.split()]


_FLAGS = ("--column", "--pair-column", "--target-column", "--label-column")
_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_TEXTS = (
    *("sentence", "content", "body", "review", "document", "comment", "tweet", "message", "passage"),
    *("paragraph", "article", "abstract", "utterance", "prompt", "question", "input", "instruction"),
    *("texts", "sentences", "reviewtext", "commenttext", "tweettext", "fulltext", "inputtext"),
)
_PAIRS = _name_pairs(
    "text+textpair text+pair text1+text2 texta+textb sentence1+sentence2 sentencea+sentenceb "
    "premise+hypothesis question1+question2 question+sentence question+passage query+passage"
)
_TARGETS = _name_pairs(
    "source+target src+tgt sourcetext+targettext inputtext+targettext input+target input+output text+target "
    "text+summary document+summary article+summary article+highlights dialogue+summary prompt+completion "
    "prompt+response instruction+response instruction+output question+answer"
)
_LABELS = ("label", "labels", "goldlabel")
_OTHER_LABELS = ("sentiment", "class", "category", "polarity", "emotion", "intent")
_NEVER_TEXT = re.compile(r"id|idx|index|unnamed\d+|" + "|".join(_LABELS + _OTHER_LABELS))
_NAME = re.compile(r"[^\W\d]([\w.-]{0,30}\w)?|Unnamed: \d+")
_CUSTOMARY = {*_CHATS, *_TEXTS, *_LABELS, *_OTHER_LABELS, *(n for both in _PAIRS + _TARGETS for n in both)}


def known_names(given: Columns) -> set[str]:
    return _CUSTOMARY | {plain_name(name) for name in astuple(given) if name}


def choose_columns(cells: Mapping[str, object], given: Columns, where: str, *, guess: bool) -> Columns:
    """Complete the user's choice from a row's names. With `guess`, the only column left may be the text."""
    text, pair, target, label = (
        _named(cells, name, flag, where) for name, flag in zip(astuple(given), _FLAGS, strict=True)
    )
    free = [name for name in cells if name not in (text, pair, target, label)]

    def among(*names: str) -> list[str]:
        return [name for name in free if plain_name(name) in names]

    if text is None:
        # Names that read like data may be a first row with no header above it.
        guess = guess and all(_NAME.fullmatch(name) for name in cells)
        firsts = [first for first, second in _PAIRS + _TARGETS if among(first) and among(second)]
        paired = [first for first, second in _PAIRS if among(first) and among(second)]
        seconds = {second for first, second in _PAIRS if first in paired}
        candidates = (
            [name for name in among(*_CHATS) if holds_chat(cells[name])]
            or among("text")
            or among(*paired)
            or among(*({*_TEXTS, *firsts} - seconds))
            or [name for name in free if guess and _may_be_text(name, cells[name])]
        )
        if len(candidates) != 1:
            raise ManyheadsError(
                f"cannot tell which column holds the text at {where}; the columns are {list_names(cells)}. "
                "Choose one with --column or, if those are not names, add a header row"
            )
        text = candidates[0]
        free.remove(text)

    def partner(name_pairs: Sequence[Sequence[str]]) -> str | None:
        found = among(*(second for first, second in name_pairs if first == plain_name(text)))
        return found[0] if found else None

    # In many labelled tables "target" is the class, not a text to produce.
    classes = [name for name in among("target") if _is_class(cells[name], plain_name(text))]
    free = [name for name in free if name not in classes]
    if label is None:
        labels = among(*_LABELS) or among(*_OTHER_LABELS) or classes
        labels = [name for name in labels if not isinstance(cells[name], list)]
        if len(labels) > 1:
            raise ManyheadsError(
                f"cannot tell which of {list_names(labels)} holds the label at {where}; "
                "choose one with --label-column"
            )
        label = labels[0] if labels else None
    return Columns(text, pair or partner(_PAIRS), target or partner(_TARGETS), label)


def holds_chat(cell: object) -> bool:
    """Whether this is a list of turns, or the JSON for one, as a CSV file would hold it."""
    if isinstance(cell, str):
        return re.match(r'\s*\[\s*\{\s*"(role|content|from)"', cell) is not None
    return isinstance(cell, list | tuple) and all(isinstance(turn, Mapping) for turn in cell)


def _named(cells: Mapping[str, object], name: str | None, flag: str, where: str) -> str | None:
    found = None if name is None else find_column(cells, name, where)
    if name is not None and found is None:
        raise ManyheadsError(f"{where} has no column {name!r} for {flag}; choose from {list_names(cells)}")
    return found


def _may_be_text(name: str, cell: object) -> bool:
    wordy = is_blank(cell) or (isinstance(cell, str) and any(map(str.isalpha, cell)))
    return wordy and not _NEVER_TEXT.fullmatch(plain_name(name))


def _is_class(cell: object, text_name: str) -> bool:
    if isinstance(cell, str) and not re.fullmatch(r"[-\d.,\s]+", cell):
        return text_name not in ("source", "input") and len(cell.split()) == 1 and cell.isascii()
    return cell is not None
