"""Prompts with a right and a wrong answer, for tracing a task."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import file_name
from manyheads.files.formats import DataFile
from manyheads.files.rows import Row, named_texts

_REQUIRED, _OPTIONAL = ("prompt", "answer", "wrong"), ("corrupt",)


@dataclass(frozen=True)
class Prompt:
    """Spaces are kept as they were written, since " Mary" and "Mary" are different tokens."""

    prompt: str
    answer: str
    wrong: str
    corrupt: str | None = None
    where: str = field(default="", compare=False)


def read_prompts(source: Path | Sequence[Mapping[str, str]]) -> list[Prompt]:
    rows: Iterable[Row]
    if isinstance(source, Path):
        name, rows = file_name(source), DataFile.open(source, _REQUIRED + _OPTIONAL).rows()
    elif isinstance(source, Iterable) and not isinstance(source, str | Mapping):
        name, rows = "the list", (Row(f"prompts[{index}]", item) for index, item in enumerate(source))
    else:
        raise ManyheadsError(
            f"prompts cannot be a {type(source).__name__}; pass a Path, or a list of dicts with the keys "
            "prompt, answer and wrong"
        )
    prompts = [Prompt(**named_texts(row, _REQUIRED, _OPTIONAL), where=row.where) for row in rows]
    if not prompts:
        raise ManyheadsError(f"{name} holds no prompts; give rows with the fields prompt, answer and wrong")
    for prompt in prompts:
        if prompt.answer == prompt.wrong:
            raise ManyheadsError(f"{prompt.where}: answer and wrong are both {prompt.answer!r}; change one")
    return prompts
