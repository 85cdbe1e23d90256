"""Results name heads by strings."""

from typing import Any

from manyheads.shapes.ids import HeadId


def with_ids(record: Any) -> dict[str, Any]:
    """A dataclass's fields, with each head written as its id."""
    return {name: str(value) if isinstance(value, HeadId) else value for name, value in vars(record).items()}
