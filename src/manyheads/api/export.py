"""`manyheads.export`."""

import shlex
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.api.edited import Edited
from manyheads.api.result import Result
from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import writing_file, writing_folder
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, is_quantised, open_model
from manyheads.models.families import family_name
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.report.tables import html_table
from manyheads.runtimes.llama_cpp.architecture import choose_architecture
from manyheads.runtimes.llama_cpp.checking import check_in_llama_cpp, read_back
from manyheads.runtimes.llama_cpp.tensors import precision_notes
from manyheads.runtimes.llama_cpp.writing import write_gguf
from manyheads.runtimes.targets import Target, checked_target
from manyheads.units import format_bytes

_UNCHECKED = "llama-perplexity is not on PATH, so the file was only read back, and not run."


@dataclass(frozen=True)
class Exported(Result):
    """A model that was written for another runtime."""

    path: Path
    bytes: int
    architecture: str  # llama.cpp's name for it, or for ONNX the model's family
    precision: str
    checked: float | None  # the largest difference from the model's own output; None without the runtime
    command: str  # a shell line that runs it
    notes: list[str]
    warnings: list[str]

    def _fields(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path)}

    def _rows(self) -> list[dict[str, Any]]:
        return [self._fields()]

    def _repr_html_(self) -> str:
        rows = [
            ["Size", format_bytes(self.bytes)],
            ["Architecture", f"{self.architecture}, in {self.precision}"],
            ["Largest difference", "not run" if self.checked is None else f"{self.checked:.2g}"],
            ["Run it with", self.command],
        ]
        return html_table(["", str(self.path)], rows, [*self.warnings, *self.notes])


def export(
    model: ModelSource | Edited,
    output: str | PathLike[str],
    *,
    to: str,
    precision: str | None = None,
    tokenizer: Any = None,
    overwrite: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Exported:
    """Write a model, edited or not, as a GGUF file for llama.cpp or as a folder for ONNX Runtime.

    `to` is "gguf" or "onnx". `precision` is "f16", "f32" or "q8_0" for GGUF, and "f32" for ONNX. The output takes its
    place only after it has been checked.
    """
    if isinstance(model, Edited):
        tokenizer = model.tokenizer or tokenizer
        model = model.model
    target = checked_target(model, to, output, precision, overwrite=overwrite)
    device = "cpu" if isinstance(model, str | PathLike) else "auto"
    # GGUF is written from the weights as they are stored, so a 16-bit model is never widened as a whole.
    dtype = "stored" if to == "gguf" else "fp32"
    with open_model(model, tokenizer, LoadOptions(device, dtype, trust_remote_code, revision)) as hooked:
        if hooked.medium == Medium.SOUND or (hooked.medium == Medium.IMAGES and to == "gguf"):
            raise ManyheadsError(
                f"{hooked.name} reads {hooked.medium}, which --to {to} does not take; run it in transformers"
            )
        if is_quantised(hooked.model):
            raise ManyheadsError(f"{hooked.name} is quantised; export the model that it was made from")
        return _export_gguf(hooked, target) if to == "gguf" else _export_onnx(hooked, target)


def _export_gguf(hooked: HookedModel, target: Target) -> Exported:
    architecture = choose_architecture(hooked)
    with writing_file(target.path, overwrite=target.overwrite) as staged:
        tensors = write_gguf(hooked, architecture, target.precision, staged)
        check = check_in_llama_cpp(hooked, staged, target.precision, architecture.context)
        if check is None:
            read_back(staged, tensors)

    notes = [*hooked.notes, *architecture.notes, *precision_notes(tensors, target.precision)]
    if hooked.tokenizer.chat_template:
        command = ["llama-cli", "-m", str(target.path)]
    else:
        command = ["llama-completion", "-m", str(target.path), "-n", "32", "-p", "Once upon a time"]
    return Exported(
        path=target.path,
        bytes=target.path.stat().st_size,
        architecture=architecture.name,
        precision=target.precision,
        checked=check.difference if check else None,
        command=shlex.join(command),
        notes=notes if check else [*notes, _UNCHECKED],
        warnings=check.warnings if check else [],
    )


def _export_onnx(hooked: HookedModel, target: Target) -> Exported:
    # These two import the libraries of the onnx extra.
    from manyheads.runtimes.onnx.checking import check_in_onnx_runtime
    from manyheads.runtimes.onnx.writing import GRAPH_FILE, require_traceable, run_command, write_onnx

    require_traceable(hooked)
    with writing_folder(target.path, overwrite=target.overwrite, sources=[Path(hooked.name)]) as staged:
        interface = write_onnx(hooked, staged)
        difference = check_in_onnx_runtime(hooked, staged / GRAPH_FILE)

    return Exported(
        path=target.path,
        # A graph of more than 2 GB keeps its weights in a second file.
        bytes=sum(file.stat().st_size for file in target.path.glob(f"{GRAPH_FILE}*")),
        architecture=family_name(hooked.config_fields()["model_type"]),
        precision=target.precision,
        checked=difference,
        command=run_command(interface, target.path),
        notes=list(hooked.notes),
        warnings=[],
    )
