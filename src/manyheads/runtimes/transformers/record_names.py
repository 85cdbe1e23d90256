"""What a checkpoint, its card and its exports call a model. They get published, and a path says too much."""

import os
import re
from pathlib import PureWindowsPath

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_HUB_CACHE = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]")


def public_name(name: str) -> str:
    """A name on the Hub as it is, and for a folder the last part of its path."""
    if cached := _HUB_CACHE.search(name):
        return cached[1].replace("--", "/")
    if os.path.isdir(name):  # noqa: PTH112 - pathlib raises on odd names
        return os.path.basename(os.path.abspath(name))  # noqa: PTH100, PTH119 - this names "." too
    # The folder may be on another machine. A Windows path is split at either kind of slash.
    return name if _HUB_NAME.fullmatch(name) else PureWindowsPath(name).name
