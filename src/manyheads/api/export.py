"""`manyheads.export`."""

from dataclasses import dataclass
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.api.edited import Edited
from manyheads.api.result import Result
from manyheads.compute.devices import is_quantised
from manyheads.errors import ManyheadsError
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.hooks.attached import require_unhooked
from manyheads.models.layers import plan_of
from manyheads.report.tables import html_table
from manyheads.runtimes.registry import require_runs
from manyheads.runtimes.targets import checked_target
from manyheads.units import format_bytes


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
    load_options = LoadOptions(device, target.format.dtype, trust_remote_code, revision)
    with open_model(model, tokenizer, load_options) as hooked:
        if hooked.medium not in target.format.reads:
            raise ManyheadsError(
                f"{hooked.name} reads {hooked.medium}, which --to {to} does not take; run it in transformers"
            )
        require_unhooked(hooked.model, "export")
        if is_quantised(hooked.model):
            raise ManyheadsError(f"{hooked.name} is quantised; export the model that it was made from")
        require_runs(target.runtime, plan_of(hooked.layers), hooked.config_fields(), hooked.name)
        # A writer imports its runtime's libraries, which may be those of an optional extra.
        written = import_module(target.format.writer).export(hooked, target)
    fields = vars(written) | {"notes": [*hooked.notes, *written.notes]}
    return Exported(path=target.path, precision=target.precision, **fields)
