"""No output replaces one of the inputs, or a file that manyheads did not write."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import is_device

# How each kind of file that manyheads writes starts. A new kind of output needs a row here to be written twice.
_OWN_FILES = {
    "page": rb"<!doctype html>\n.{0,1000}<title>[^<]* \xc2\xb7 manyheads</title>",
    "plot": rb"\x89PNG.{37}Software\0manyheads",
    # All of it is matched, so that a table with the user's remarks added is the user's.
    "table": rb"id,roles,importance[^\r]*\r\n([\w.]+,[\w ]*(,[-+.\deinfa]*)+\r\n)+\Z",
    # llama.cpp's own tools write these keys in another order, also when they quantise an export.
    "export": rb"GGUF.{28}general\.architecture.{20,60}general\.name.{20,300}general\.file_type.{16}general\.quant",
    "Modelfile": rb"# Written by manyheads, for Ollama\.",
}
_START_BYTES = 16 * 1024**2


def own_kind(path: Path, size: int = _START_BYTES) -> str | None:
    """The kind of output that this file is, if its first `size` bytes show that manyheads wrote it."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(size)
        return next((kind for kind, mark in _OWN_FILES.items() if re.match(mark, start, re.DOTALL)), None)
    return None


def check_outputs(outputs: Iterable[str | os.PathLike[str] | None], inputs: Iterable[object]) -> None:
    """Refuse an output that would replace an input, another output, or a file that manyheads did not write.

    Links are followed. `inputs` may hold lists; whatever is not an existing path, such as a Hub name, is passed over.
    """
    targets = [Path(output) for output in outputs if output is not None and not is_device(Path(output))]
    for first, second in combinations(targets, 2):
        if os.path.realpath(first) == os.path.realpath(second):
            raise ManyheadsError(f"two outputs would both be written to {first}; give each its own name")
    sources = list(_existing_paths(inputs))
    for target in filter(os.path.exists, targets):
        kind = own_kind(target)
        relation = next(filter(None, (_relation(target, kind, source) for source in sources)), None)
        if relation:
            raise ManyheadsError(f"the output {target} {relation}, which would be lost; choose another name")
        if kind is None and target.is_file() and target.stat().st_size:
            raise ManyheadsError(
                f"{target} exists, and manyheads did not write it as it is; delete it, or choose another name"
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


def _relation(target: Path, kind: str | None, source: Path) -> str | None:
    if source == Path("-"):
        with suppress(io.UnsupportedOperation):  # It has been replaced by an object in memory.
            if os.path.samestat(os.fstat(sys.stdin.fileno()), target.stat()):
                return "is the file on standard input"
    elif target.samefile(source):
        return f"is the input {source}"
    elif target.is_dir():
        if any(target.samefile(parent) for parent in source.resolve().parents):
            return f"holds the input {source}"
    elif kind in (None, "table"):  # No reader takes our pages, plots or exports from a folder.
        for path in source.rglob("*"):
            if path.is_file() and path.samefile(target):
                return f"is {path}, a file of the input folder {source}"
    return None
