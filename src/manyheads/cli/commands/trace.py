"""`manyheads trace`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text


def command(
    model: options.Model,
    prompts: Annotated[
        Path, Option(help="JSON Lines or CSV of prompt, answer, wrong and, optionally, corrupt.")
    ],
    no_bos: options.NoBos = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    seed: Annotated[int, Option(help="Taken like everywhere else; a trace draws nothing at random.")] = 0,
    json: options.Json = False,
) -> None:
    """Find the heads that make a model prefer right answers to wrong ones."""
    from manyheads.api.trace import summary, trace

    traced = trace(
        model,
        prompts=prompts,
        bos=not no_bos,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
    )
    if json:
        print_json(traced.to_dict())
        return
    header, rows, notes = summary(traced)
    print_text(f"{model}: {len(traced.heads)} heads, {traced.prompts:,} prompts\n", bold=True)
    print_table(header, rows)
    for note in notes:
        print_text(f"\n{note}")
