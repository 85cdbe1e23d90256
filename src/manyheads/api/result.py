"""What every result object has in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from manyheads.heads import HeadId, parse_head, require_known

FORMAT_VERSION = 1


class Result(ABC):
    """A verb's answer. It displays itself in a notebook, and `to_dict` is what `--json` prints."""

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._fields()}

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def _repr_html_(self) -> str: ...


def with_ids(record: Any) -> dict[str, Any]:
    """A dataclass's fields, with each head written as its id."""
    return {name: str(value) if isinstance(value, HeadId) else value for name, value in vars(record).items()}


def index_of(head: str, heads: Sequence[HeadId]) -> int:
    """Where the head that the user named is among `heads`."""
    wanted = parse_head(head)
    require_known([wanted], heads)
    return heads.index(wanted)
