"""The record in `config.json` that ties an edited model's heads to the original's."""

from typing import Any

from manyheads.errors import ManyheadsError

RECORD_VERSION = 1


def read_record(config: Any) -> dict[str, Any] | None:
    record = getattr(config, "manyheads", None)
    if record is None:
        return None
    version = record.get("format_version") if isinstance(record, dict) else None
    if version != RECORD_VERSION:
        raise ManyheadsError(
            f"the checkpoint's manyheads record has format_version {version!r}, and this release reads "
            f"{RECORD_VERSION}; upgrade manyheads"
        )
    return record
