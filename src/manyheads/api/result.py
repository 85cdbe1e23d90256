"""What every result object has in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId, parse_head, require_known

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1


class Result(ABC):
    """A verb's answer. It displays itself in a notebook, and `to_dict` is what `--json` prints."""

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._fields()}

    def to_frame(self) -> "DataFrame":
        """The result as a pandas table. Where a row is a head, it is indexed by the head's id."""
        from pandas import DataFrame  # slow to import

        rows = self._rows()
        frame = DataFrame(rows)
        if rows and {"id", "layer", "head"} <= set(rows[0]):
            frame.index = [row["id"] for row in rows]
        return frame

    def _rows(self) -> list[dict[str, Any]]:
        """The rows of `to_frame`. These serve a result whose JSON has `heads`, each with an `id` and numbers."""
        return [head_row(head["id"], head) for head in self._fields()["heads"]]

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def _repr_html_(self) -> str: ...


def head_row(head: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """A row of `to_frame` for one head: where the head is, and then `values`."""
    parsed = parse_head(head)
    stack = {"stack": parsed.stack} if parsed.stack else {}
    return {"id": head, **stack, "layer": parsed.layer, "head": parsed.head, **values}


def require_plottable(name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise ManyheadsError(f"this result has no {name!r} to plot; it has {', '.join(choices)}")


def with_ids(record: Any) -> dict[str, Any]:
    """A dataclass's fields, with each head written as its id."""
    return {name: str(value) if isinstance(value, HeadId) else value for name, value in vars(record).items()}


def index_of(head: str, heads: Sequence[HeadId]) -> int:
    """Where the head that the user named is among `heads`."""
    wanted = parse_head(head)
    require_known([wanted], heads)
    return heads.index(wanted)


def paths_among(inputs: Sequence[object]) -> list[object]:
    """What a result keeps of its inputs, so that saving it overwrites none: names, and never a model or a text."""
    # A string in a list is a text, and not the name of a file.
    listed = [item for group in inputs if isinstance(group, list | tuple) for item in group]
    names = [item for item in inputs if isinstance(item, str | PathLike)]
    paths = [*names, *(item for item in listed if isinstance(item, PathLike))]
    # The working folder may change before the result is saved.
    return [Path(path).resolve() if os.path.exists(path) else path for path in paths]  # noqa: PTH110
