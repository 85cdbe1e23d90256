"""What every result object has in common."""

from abc import ABC, abstractmethod
from typing import Any

FORMAT_VERSION = 1


class Result(ABC):
    """A verb's answer. It displays itself in a notebook, and `to_dict` is what `--json` prints."""

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._fields()}

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def _repr_html_(self) -> str: ...
