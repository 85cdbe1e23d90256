"""Which of a table's columns hold the text, its pair, the target and the label, or the parts of a chat."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

from manyheads.errors import ManyheadsError
from manyheads.files.chats import ChatColumns, holds_chat, is_turn
from manyheads.files.tables.rows import find_column, is_blank, is_near_miss, list_names, plain_name


@dataclass(frozen=True)
class Columns:
    """The names given by --column, --pair-column, --target-column and --label-column."""

    text: str | None = None
    pair: str | None = None
    target: str | None = None
    label: str | None = None


@dataclass(frozen=True)
class Layout:
    """What each column is read as. A row is a text, or a chat, or token ids."""

    text: str | None = None
    pair: str | None = None
    target: str | None = None
    label: str | None = None
    score: str | None = None
    chat: ChatColumns | None = None
    input_ids: str | None = None
    attention_mask: str | None = None
    token_type_ids: str | None = None

    def uses(self) -> dict[str, str]:
        """Each column that is read, and what it is read as."""
        uses = {**vars(self.chat or ChatColumns()), **vars(self)}
        return {column: use for use, column in uses.items() if isinstance(column, str)}


def _name_pairs(names: str) -> list[list[str]]:
    return [pair.split("+") for pair in names.split()]


_FLAGS = ("--column", "--pair-column", "--target-column", "--label-column")
_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPTS = ("prompt", "instruction")
_REPLIES = ("completion", "chosen", "response", "output")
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
_SCORES = ("score", "similarity", "similarityscore", "relatednessscore")
_NEVER_TEXT = re.compile(r"id|idx|index|unnamed\d+|" + "|".join(_LABELS + _OTHER_LABELS))
_NAME = re.compile(r"[^\W\d]([\w.-]{0,30}\w)?|Unnamed: \d+")
_CUSTOMARY = {
    *(_CHATS + _REPLIES + _TEXTS + _LABELS + _OTHER_LABELS),
    *(name for pair in _PAIRS + _TARGETS for name in pair),
    *("inputids", "attentionmask", "rejected", "assistant"),
}


def known_names(given: Columns) -> set[str]:
    return _CUSTOMARY | {plain_name(name) for name in astuple(given) if name}


class _Unclaimed:
    """The columns that the user did not name, each with a typical cell."""

    def __init__(self, cells: Mapping[str, object], claimed: Sequence[str | None]) -> None:
        self.cells = {name: cell for name, cell in cells.items() if name not in claimed}

    def named(self, *names: str) -> list[str]:
        return [column for column in self.cells if plain_name(column) in names]

    def first(self, *names: str) -> str | None:
        """The column with the earliest of these names."""
        return next((column for name in names for column in self.named(name)), None)

    def first_or_near(self, *names: str) -> str | None:
        """Failing those names, a column of plain cells whose name is a slip for one of them."""
        near = (
            column
            for column, cell in self.cells.items()
            if plain_name(column) not in _CUSTOMARY
            and not plain_name(column).endswith("id")
            and (holds_chat(cell) or not isinstance(cell, list | tuple))
            and any(is_near_miss(column, name) for name in names)
        )
        return self.first(*names) or next(near, None)


def choose_layout(cells: Mapping[str, object], given: Columns, where: str, *, guess: bool) -> Layout:
    """Complete the user's choice of columns. `cells` has a typical cell of each.

    With `guess`, the only column of words may be the text, whatever its name.
    """
    text, pair, target, label = (
        _named(cells, name, flag, where) for name, flag in zip(astuple(given), _FLAGS, strict=True)
    )
    free = _Unclaimed(cells, [text, pair, target, label])
    chat = None if pair else _chat_columns(cells, free, text, target, where)
    if chat:
        # A row whose chat is null may hold a plain text instead.
        plain_text = _Unclaimed(free.cells, astuple(chat)).first("text")
        return Layout(text=plain_text, chat=chat, label=label or _label(free, [], where))

    input_ids = text if plain_name(text) == "inputids" else free.first("inputids")
    if input_ids and (input_ids == text or not (text or _customary_texts(free))):
        return Layout(
            label=label or _label(free, [], where),
            input_ids=input_ids,
            attention_mask=free.first("attentionmask"),
            token_type_ids=free.first("tokentypeids"),
        )

    text = text or _text(cells, free, where, guess=guess)
    # In many labelled tables "target" is the class, not a text to produce.
    classes = [name for name in free.named("target") if _is_class(cells[name], plain_name(text))]
    label = label or _label(_Unclaimed(free.cells, [text]), classes, where)
    free = _Unclaimed(free.cells, [text, label, *classes])
    pair = pair or free.first_or_near(*_partners(text, _PAIRS))
    target = target or free.first_or_near(*_partners(text, _TARGETS))
    return Layout(text, pair, target, label, score=free.first(*_SCORES) if pair else None)


def _chat_columns(
    cells: Mapping[str, object], free: _Unclaimed, text: str | None, target: str | None, where: str
) -> ChatColumns | None:
    if text is not None:
        chat = (
            ChatColumns(text, target)
            if holds_chat(cells[text]) or holds_chat(cells.get(target or ""))
            else None
        )
    else:
        chat = _inferred_chat(free, target, where)
    if chat is None:
        return None
    return replace(
        chat,
        system=free.first("system", "systemprompt", "systemmessage"),
        history=None if chat.prompt == free.first("history") else free.first("history"),
        tools=free.first("tools"),
    )


def _inferred_chat(free: _Unclaimed, target: str | None, where: str) -> ChatColumns | None:
    chats = [name for name, cell in free.cells.items() if holds_chat(cell)]
    chosen = free.first("chosen")

    # The whole conversation in one column. A list of anything else there is refused as a malformed chat.
    for name in free.named(*_CHATS):
        if name in chats or isinstance(free.cells[name], list | tuple):
            return ChatColumns(name, chosen if chosen and is_turn(free.cells[chosen]) else target)

    # A prompt and a reply, each a text or a list of turns.
    prompt = free.first(*_PROMPTS) or free.first("question", "query") or (chosen and free.first("input"))
    reply = target or free.first_or_near(*_REPLIES)
    if free.named("user") and free.named("assistant"):
        prompt = free.first("user")
        reply = free.first("assistant")
    given = free.first("input", "context")
    exchange = ChatColumns(prompt, reply, input=None if given == prompt or prompt in chats else given)
    if prompt in chats or reply in chats:
        return exchange

    if len(chats) > 1:
        raise ManyheadsError(f"{where} has chats in {list_names(chats)}; choose one with --column")
    if chats and not (prompt and reply and chats == free.named("history")):
        return ChatColumns(chats[0], reply if chats == free.named("history") else target)
    if prompt and reply and not target and not free.named("text"):
        return exchange
    return None


def _customary_texts(free: _Unclaimed) -> list[str]:
    paired = {first: second for first, second in _PAIRS if free.named(first) and free.first_or_near(second)}
    with_target = {first for first, second in _TARGETS if free.named(first) and free.first_or_near(second)}
    return (
        free.named("text")
        or free.named(*paired)
        or free.named(*_TEXTS, *with_target)
        or free.named("chosen")  # Preference rows whose prompt is part of both texts.
    )


def _text(cells: Mapping[str, object], free: _Unclaimed, where: str, *, guess: bool) -> str:
    candidates = _customary_texts(free)
    # Names that read like data may be a first row with no header above it.
    if not candidates and guess and all(_NAME.fullmatch(name) for name in cells):
        candidates = [name for name, cell in free.cells.items() if _may_be_text(name, cell)]
    if len(candidates) != 1:
        raise ManyheadsError(
            f"cannot tell which column holds the text at {where}; the columns are {list_names(cells)}. "
            "Choose one with --column or, if those are not names, add a header row"
        )
    return candidates[0]


def _label(free: _Unclaimed, classes: list[str], where: str) -> str | None:
    labels = free.named(*_LABELS) or free.named(*_OTHER_LABELS) or classes
    labels = labels or list(filter(None, [free.first("labelid") or free.first_or_near(*_LABELS)]))
    # A list there is a label for each token.
    labels = [name for name in labels if not _is_list(free.cells[name])]
    if len(labels) > 1:
        raise ManyheadsError(
            f"cannot tell which of {list_names(labels)} holds the label at {where}; "
            "choose one with --label-column"
        )
    return labels[0] if labels else None


def _partners(text: str, name_pairs: Sequence[Sequence[str]]) -> list[str]:
    return [second for first, second in name_pairs if first == plain_name(text)]


def _named(cells: Mapping[str, object], name: str | None, flag: str, where: str) -> str | None:
    found = None if name is None else find_column(cells, name, where)
    if name is not None and found is None:
        raise ManyheadsError(f"{where} has no column {name!r} for {flag}; choose from {list_names(cells)}")
    return found


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, str) and cell.startswith("["))


def _may_be_text(name: str, cell: object) -> bool:
    """A list of sentences or objects counts, so that a column of metadata beside it is not taken for the text."""
    if isinstance(cell, list | tuple):
        return any(isinstance(item, Mapping | list) or " " in str(item) for item in cell)
    wordy = is_blank(cell) or (isinstance(cell, str) and any(map(str.isalpha, cell)))
    return wordy and not _NEVER_TEXT.fullmatch(plain_name(name))


def _is_class(cell: object, text_name: str) -> bool:
    if isinstance(cell, str) and not re.fullmatch(r"[-\d.,\s]+", cell):
        return text_name not in ("source", "input") and len(cell.split()) == 1 and cell.isascii()
    return cell is not None
