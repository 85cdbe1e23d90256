"""The record in `config.json` that ties an edited model's heads to the original's."""

from typing import Any

from manyheads.errors import ManyheadsError

RECORD_VERSION = 2  # which adds windows; a record without them is still written as version 1


def read_record(config: Any) -> dict[str, Any] | None:
    record = getattr(config, "manyheads", None)
    if record is None:
        return None
    version = record.get("format_version") if isinstance(record, dict) else None
    if version not in range(1, RECORD_VERSION + 1):
        raise ManyheadsError(
            f"the checkpoint's manyheads record has format_version {version!r}, and this release reads up to "
            f"{RECORD_VERSION}; upgrade manyheads"
        )
    return record
