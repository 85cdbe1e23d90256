"""What `export` can write, checked before any model loads. No torch."""

from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import check_output_file, check_output_folder
from manyheads.files.writing.outputs import check_outputs

# The first precision of each format is its default.
PRECISIONS = {"gguf": ("f16", "f32", "q8_0"), "onnx": ("f32",)}
_ONNX_LIBRARIES = ("onnxruntime", "onnxscript", "onnx")


@dataclass(frozen=True)
class Target:
    format: str
    path: Path
    precision: str
    overwrite: bool


def checked_target(
    model: object, to: str, output: str | PathLike[str], precision: str | None, *, overwrite: bool
) -> Target:
    if to not in PRECISIONS:
        raise ManyheadsError(f"--to is gguf or onnx, not {to!r}")
    precision = precision or PRECISIONS[to][0]
    if precision not in PRECISIONS[to]:
        raise ManyheadsError(
            f"with --to {to}, --precision is {' or '.join(PRECISIONS[to])}, not {precision!r}"
        )
    path = Path(output).expanduser()

    if to == "gguf":
        if path.suffix.lower() != ".gguf":
            raise ManyheadsError(f"--to gguf writes one file, so give a name that ends in .gguf, not {path}")
        check_output_file(path, overwrite=overwrite)
        check_outputs([path], [model])
    else:
        if path.suffix.lower() in (".onnx", ".gguf"):
            raise ManyheadsError(
                f"--to onnx writes a folder with model.onnx and the tokenizer, so give a name such as {path.stem}-onnx"
            )
        _require_onnx()
        sources = [Path(model).expanduser()] if isinstance(model, str | PathLike) else []
        check_output_folder(path, overwrite=overwrite, sources=sources)
    return Target(to, path, precision, overwrite)


def _require_onnx() -> None:
    for library in _ONNX_LIBRARIES:
        if find_spec(library) is None:
            raise ManyheadsError(f"--to onnx needs {library}; install it with: pip install 'manyheads[onnx]'")
