"""`manyheads trace`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.printing import print_json
from manyheads.cli.summaries import print_summary
from manyheads.errors import ManyheadsError
from manyheads.files.text.prompts import read_prompts, require_corrupt
from manyheads.files.writing.atomic import check_writable
from manyheads.files.writing.outputs import check_outputs
from manyheads.report.summaries.trace import trace_summary


def command(
    model: options.Model,
    prompts: Annotated[
        Path,
        Option(
            help="JSON Lines or CSV of prompt (or messages), answer and, optionally, wrong, corrupt and marks."
        ),
    ],
    by_position: Annotated[
        bool, Option("--by-position", help="Also patch one position, or one mark, at a time.")
    ] = False,
    to: Annotated[
        list[str] | None,
        Option(
            metavar="INPUTS", help="Also patch the paths into these inputs, such as L9H9.q,L9H6.q or MLP9."
        ),
    ] = None,
    denoise: Annotated[
        bool, Option("--denoise", help="Put clean outputs into the corrupted run, and not the reverse.")
    ] = False,
    no_patching: Annotated[
        bool, Option("--no-patching", help="Leave out the patch effects, which take most of the time.")
    ] = False,
    edges: Annotated[
        bool, Option("--edges", help="Also find the circuit, and measure its faithfulness.")
    ] = False,
    keep_edges: Annotated[
        int | None, Option(metavar="N", min=0, help="The edges of the circuit; 1,000 by default.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the circuit's page here.")] = None,
    no_bos: options.NoBos = False,
    encoding: options.Encoding = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    seed: Annotated[int, Option(help="Decides which prompts choose the edges, and which test them.")] = 0,
    json: options.Json = False,
) -> None:
    """Find the heads that make a model prefer right answers to wrong ones, and the circuit that they form."""
    edges = edges or keep_edges is not None
    if output:
        if not edges:
            raise ManyheadsError("-o writes the page of a circuit; add --edges")
        check_outputs([output], [model, prompts])
        check_writable(output)
    if prompts.is_file():  # a bad file is refused before torch is imported; a pipe can be read only once
        flags = {"--edges": edges, "--to": to, "--by-position": by_position, "--denoise": denoise}
        require_corrupt(read_prompts(prompts, encoding), flags)
    traced = manyheads.trace(
        model,
        prompts=prompts,
        by_position=by_position,
        to=",".join(to) if to else None,
        denoise=denoise,
        patching=not no_patching,
        edges=edges,
        keep_edges=keep_edges,
        bos=not no_bos,
        seed=seed,
        encoding=encoding,
        revision=revision,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
    )
    if output:
        traced.save(output)
    if json:
        print_json(traced.to_dict())
        return
    summary = trace_summary(traced.to_dict())
    if output:
        summary.append(f"Open {output} to explore the circuit.")
    print_summary(f"{model}: {len(traced.heads)} heads, {traced.prompts:,} prompts", summary)
