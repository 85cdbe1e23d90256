"""Prompts with right and wrong answers, for tracing a task."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from manyheads.errors import ManyheadsError
from manyheads.files.chats import Message, holds_chat, read_messages
from manyheads.files.notes import add_note
from manyheads.files.tables.rows import (
    MISSING,
    Row,
    cell_text,
    list_names,
    named_cells,
    parse_literal,
    plain_name,
    whole_number,
)
from manyheads.files.text.decoding import check_encoding, file_name
from manyheads.files.text.formats import read_rows

_FIELDS = ("prompt", "messages", "corrupt", "answer", "completion", "wrong", "marks")

END = "END"  # the mark that every prompt has, on its last token

Chat = tuple[Message, ...]


class Mark(NamedTuple):
    """A name for one word of a prompt."""

    name: str
    word: str
    occurrence: int  # 1 is the first, and -1 the last


@dataclass(frozen=True)
class Prompt:
    """Spaces are kept as they were written, since " Mary" and "Mary" are different tokens.

    A tuple of answers is a list of alternatives. `wrong` is empty where the answer is scored alone, and both are
    empty where a metric of the user's takes their place.
    """

    prompt: str | Chat
    answer: str | tuple[str, ...]
    wrong: str | tuple[str, ...]
    corrupt: str | Chat | None = None
    marks: tuple[Mark, ...] = ()
    where: str = field(default="", compare=False)
    row: Any = field(default=None, compare=False)  # as it was given, for that metric
    notes: tuple[str, ...] = field(default=(), compare=False)  # on how it was read

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer,) if isinstance(self.answer, str) else self.answer

    @property
    def wrongs(self) -> tuple[str, ...]:
        return (self.wrong,) if isinstance(self.wrong, str) else self.wrong


def read_prompts(source: Any, encoding: str | None = None, *, with_answers: bool = True) -> list[Prompt]:
    """Read a Path, a list of dicts, a data frame or a dataset."""
    check_encoding(encoding)
    rows: Iterable[Row]
    file_notes: list[str] = []
    if hasattr(source, "iterrows"):
        source = source.to_dict("records")
    if isinstance(source, Path):
        name = file_name(source)
        rows = read_rows(source, _FIELDS, encoding=encoding, notes=file_notes)
    elif isinstance(source, Iterable) and not isinstance(source, str | Mapping):
        name = "the list"
        rows = (Row(f"prompts[{index}]", item) for index, item in enumerate(source))
    else:
        raise ManyheadsError(
            f"prompts cannot be a {type(source).__name__}; pass a Path, or a list of dicts with the keys "
            "prompt, answer and wrong"
        )
    # Reading fills the file's notes, so it ends before the first prompt takes them.
    prompts = [_prompt(row, list(file_notes), with_answers) for row in list(rows)]
    if not prompts:
        raise ManyheadsError(f"{name} holds no prompts; give rows with the fields prompt, answer and wrong")
    return prompts


def require_corrupt(prompts: Sequence[Prompt], options: Mapping[str, object]) -> None:
    """`options` has the value of each flag that needs corrupted prompts."""
    flags = [flag for flag, value in options.items() if value]
    if flags and not any(prompt.corrupt for prompt in prompts):
        raise ManyheadsError(
            f"{flags[0]} compares each prompt with a corrupted one; "
            "add a `corrupt` field, with the words that decide the answer changed"
        )


def _prompt(row: Row, notes: list[str], with_answers: bool) -> Prompt:
    given = row.cells if isinstance(row.cells, Mapping) else {}
    names = {plain_name(name) for name in given}
    if not names & {"prompt", "messages"}:
        raise ManyheadsError(
            f"{row.where} has no field 'prompt'; it has {list_names(map(str, given))}, and needs 'prompt' or 'messages'"
        )
    optional = ["prompt", "messages", "corrupt", *names & {"marks"}]
    answer_name = "completion" if "completion" in names and "answer" not in names else "answer"
    if with_answers:
        cells = named_cells(row, [answer_name], [*optional, "wrong"], notes=notes)
    else:
        cells = named_cells(row, (), optional)  # the metric may read any other column
    if "prompt" in cells and "messages" in cells:
        raise ManyheadsError(f"{row.where} has both 'prompt' and 'messages'; keep one")
    if "prompt" not in cells and "messages" not in cells:
        raise ManyheadsError(f"{row.where}: 'prompt' is empty; fill it in or delete the row")

    prompt = _text_or_chat(cells, "messages" if "messages" in cells else "prompt", row.where, notes)
    corrupt = _text_or_chat(cells, "corrupt", row.where, notes) if "corrupt" in cells else None
    if isinstance(prompt, str) and isinstance(corrupt, tuple):
        raise ManyheadsError(f"{row.where}: 'corrupt' is a chat and 'prompt' is a text; make them alike")
    if isinstance(prompt, tuple) and isinstance(corrupt, str):
        add_note(
            notes,
            "Where 'corrupt' is a text and the prompt is a chat, it replaces the last message's content.",
        )
        corrupt = (*prompt[:-1], prompt[-1] | {"content": corrupt})

    answer = _answers(cells[answer_name], answer_name, row.where) if with_answers else ()
    wrong = _answers(cells["wrong"], "wrong", row.where) if "wrong" in cells else ()
    marks = _marks(cells["marks"], row.where) if "marks" in cells else ()
    as_given = {name: None if cell is MISSING else cell for name, cell in given.items()}
    result = Prompt(prompt, answer, wrong, corrupt, marks, row.where, as_given, tuple(notes))
    for text in result.answers:
        if text in result.wrongs:
            raise ManyheadsError(f"{row.where}: answer and wrong are both {text!r}; change one")
    return result


def _text_or_chat(cells: Mapping[str, object], name: str, where: str, notes: list[str]) -> str | Chat:
    cell = _plain(cells[name])
    if name != "messages" and not holds_chat(cell):
        return cell_text(cell, name, where) or ""
    messages = read_messages(cell, where, notes)
    if not messages:
        raise ManyheadsError(f"{where}: {name!r} is empty; fill it in or delete the row")
    return messages


def _answers(cell: object, name: str, where: str) -> str | tuple[str, ...]:
    cell = _plain(cell)
    if holds_chat(cell):  # TRL gives a chat's completion as a list of turns
        cell = read_messages(cell, where)[-1]["content"]
    # A table has no other way to hold a list. A citation such as [1] stays a text.
    written = parse_literal(cell) if isinstance(cell, str) else None
    if isinstance(written, list) and written and (len(written) > 1 or isinstance(written[0], str)):
        cell = written
    if not isinstance(cell, list | tuple):
        return cell_text(cell, name, where) or ""
    texts = [cell_text(item, name, where) for item in cell]
    if not texts or None in texts:
        raise ManyheadsError(f"{where}: the list in {name!r} is empty or holds an empty text; fill it in")
    return tuple(dict.fromkeys(filter(None, texts)))


def _marks(cell: object, where: str) -> tuple[Mark, ...]:
    named = parse_literal(cell) if isinstance(cell, str) else cell
    if not isinstance(named, Mapping):
        raise ManyheadsError(
            f"{where}: 'marks' gives names to words of the prompt; "
            'write it as {"IO": "Mary", "S2": ["John", 2]}'
        )
    # Parquet gives each row the marks of all rows, with nothing in those that it lacks.
    return tuple(_mark(str(name), _plain(word), where) for name, word in named.items() if word is not None)


def _mark(name: str, given: object, where: str) -> Mark:
    if name == END:
        raise ManyheadsError(f"{where}: the mark {END} is always the last token; delete it, or rename it")
    word, count = given if isinstance(given, list | tuple) and len(given) == 2 else (given, 1)
    occurrence = whole_number(str(count))
    if not isinstance(word, str) or not word.strip() or not occurrence:
        raise ManyheadsError(
            f"{where}: the mark {name!r} is {given!r}; give a word of the prompt as a text, "
            'or a word and which occurrence, counted from 1, as in ["John", 2]'
        )
    return Mark(name, word.strip(), occurrence)


def _plain(cell: Any) -> object:
    """A data frame holds a list as a numpy array."""
    return cell.tolist() if hasattr(cell, "tolist") else cell
