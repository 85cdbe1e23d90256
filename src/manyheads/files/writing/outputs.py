"""No output may be one of the inputs."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from manyheads.errors import ManyheadsError

# No reader takes these from a folder, so last run's report may be replaced in the folder of a model or its data.
_NEVER_READ = (".html", ".htm", ".png", ".svg", ".pdf", ".gguf", ".onnx")


def check_outputs(outputs: Iterable[str | os.PathLike[str] | None], inputs: Iterable[object]) -> None:
    """Refuse an output that is an input, holds one, replaces a file of an input folder, or is another output.

    Links are followed. `inputs` may hold lists; whatever is not an existing path, such as a Hub name, is passed over.
    """
    targets = [Path(output) for output in outputs if output is not None]
    # Devices and pipes, such as /dev/null, are written to and never replaced.
    targets = [path for path in targets if path.is_file() or path.is_dir() or not path.exists()]
    for first, second in combinations(targets, 2):
        if os.path.realpath(first) == os.path.realpath(second):
            raise ManyheadsError(f"two outputs would both be written to {first}; give each its own name")
    sources = list(_existing_paths(inputs))
    for target in filter(Path.exists, targets):
        for source in sources:
            relation = _relation(target, source)
            if relation:
                raise ManyheadsError(
                    f"the output {target} {relation}, which would be lost; choose another name"
                )


def _existing_paths(inputs: Iterable[object]) -> Iterator[Path]:
    for item in inputs:
        if isinstance(item, list | tuple):
            yield from _existing_paths(item)
        elif isinstance(item, str | os.PathLike):
            # os.path, since pathlib raises on an unknown ~user and on a name that is too long.
            path = os.path.expanduser(item)  # noqa: PTH111
            if path == "-" or os.path.exists(path):  # noqa: PTH110
                yield Path(path)


def _relation(target: Path, source: Path) -> str | None:
    if source == Path("-"):
        return "is the file on standard input" if _is_standard_input(target) else None
    if target.samefile(source):
        return f"is the input {source}"
    if target.is_dir():
        inside = any(target.samefile(parent) for parent in source.resolve().parents)
        return f"holds the input {source}" if inside else None
    if source.is_dir():
        for path in source.rglob("*"):
            if path.suffix.lower() not in _NEVER_READ and path.is_file() and path.samefile(target):
                return f"is {path}, a file of the input folder {source}"
    return None


def _is_standard_input(path: Path) -> bool:
    with suppress(io.UnsupportedOperation):  # It has been replaced by an object in memory.
        return os.path.samestat(os.fstat(sys.stdin.fileno()), path.stat())
    return False
