"""`manyheads export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.printing import print_json, print_text
from manyheads.runtimes.registry import EXPORTERS
from manyheads.runtimes.targets import checked_target
from manyheads.units import format_bytes

_FORMATS = ", ".join(f"{name} for {runtime.title}" for name, runtime in EXPORTERS.items()) + "."


def command(
    model: options.Model,
    to: Annotated[str, Option(metavar="|".join(EXPORTERS), help=_FORMATS)],
    output: Annotated[
        Path, Option("--output", "-o", metavar="PATH", help="A .gguf file, or for ONNX a folder.")
    ],
    precision: Annotated[
        Literal["f32", "f16", "q8_0"] | None,
        Option(help="Of the weights. GGUF's default is f16; ONNX has f32."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Write a model, edited or not, for llama.cpp or ONNX Runtime, and check it there."""
    # Checked here too, so that a refusal does not wait for torch.
    target = checked_target(model, to, output, precision, overwrite=overwrite)
    exported = manyheads.export(
        model,
        output,
        to=to,
        precision=precision,
        overwrite=overwrite,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    if json:
        print_json(exported.to_dict())
        return
    print_text(
        f"Wrote {output}: {exported.architecture} in {exported.precision}, {format_bytes(exported.bytes)}."
    )
    if exported.checked is not None:
        compared = f"{target.runtime.title}'s {target.format.compared}"
        print_text(f"{compared} differ from the model's own by at most {exported.checked:.2g}.")
    for note in exported.notes:
        print_text(f"\n{note}")
    for warning in exported.warnings:
        print_text(f"\nWarning. {warning}", bold=True)
    print_text(f"\nRun it with:\n{exported.command}")
