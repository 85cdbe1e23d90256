"""What `export` is asked to write, checked before any model loads, and what a runtime's writer hands back."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import check_output_file, check_output_folder
from manyheads.files.writing.outputs import check_outputs
from manyheads.runtimes.registry import EXPORTERS
from manyheads.runtimes.runtime import ExportFormat, Runtime


@dataclass(frozen=True)
class Target:
    runtime: Runtime
    format: ExportFormat
    path: Path
    precision: str
    overwrite: bool


@dataclass(frozen=True)
class Written:
    bytes: int
    architecture: str
    checked: float | None
    command: str
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def checked_target(
    model: object, to: str, output: str | PathLike[str], precision: str | None, *, overwrite: bool
) -> Target:
    runtime = EXPORTERS.get(to)
    if runtime is None or runtime.export_format is None:
        raise ManyheadsError(f"--to is {' or '.join(EXPORTERS)}, not {to!r}")
    wanted = runtime.export_format
    precision = precision or wanted.precisions[0]
    if precision not in wanted.precisions:
        raise ManyheadsError(
            f"with --to {to}, --precision is {' or '.join(wanted.precisions)}, not {precision!r}"
        )
    for library in wanted.libraries:
        if find_spec(library) is None:
            raise ManyheadsError(f"--to {to} needs {library}; install it with: pip install 'manyheads[{to}]'")

    path = Path(output).expanduser()
    if wanted.suffix:
        if path.suffix.lower() != wanted.suffix:
            raise ManyheadsError(
                f"--to {to} writes one file, so give a name that ends in {wanted.suffix}, not {path}"
            )
        check_output_file(path, overwrite=overwrite)
        check_outputs([path], [model])
    else:
        if path.suffix.lower().removeprefix(".") in EXPORTERS:
            raise ManyheadsError(
                f"--to {to} writes a folder with the model and its tokenizer, so give a name such as {path.stem}-{to}"
            )
        sources = [Path(model).expanduser()] if isinstance(model, str | PathLike) else []
        check_output_folder(path, overwrite=overwrite, sources=sources)
    return Target(runtime, wanted, path, precision, overwrite)
