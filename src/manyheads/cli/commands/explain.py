"""`manyheads explain`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.printing import print_json
from manyheads.cli.summaries import print_summary
from manyheads.files.writing.atomic import check_writable
from manyheads.files.writing.outputs import check_outputs
from manyheads.report.summaries.explain import explanation_summary


def command(
    model: options.Model,
    text: Annotated[str | None, Option(help="The text that the prediction follows.")] = None,
    messages: Annotated[Path | None, Option(help="A file with one chat, in place of --text.")] = None,
    token: Annotated[
        str | None,
        Option(metavar="WORD", help="What to explain, with its leading space; the likeliest by default."),
    ] = None,
    generate: Annotated[
        int | None, Option(metavar="N", min=1, help="Let the model write N tokens, and explain each.")
    ] = None,
    head: Annotated[str | None, Option(metavar="ID", help="Explain where this head looks instead.")] = None,
    query: Annotated[
        int | None, Option(metavar="N", help="The position that the head looks from; the last by default.")
    ] = None,
    key: Annotated[
        int | None, Option(metavar="N", help="The position that it looks to; its favourite by default.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the page here.")] = None,
    no_roles: Annotated[
        bool, Option("--no-roles", help="Write the page sooner, without the heads' roles.")
    ] = False,
    no_bos: options.NoBos = False,
    encoding: options.Encoding = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Explain one prediction: which heads carried what, from which tokens, and why each looked where it did."""
    if output:
        check_outputs([output], [model, messages])
        check_writable(output)
    explanation = manyheads.explain(
        model,
        text,
        messages=messages,
        token=token,
        generate=generate,
        head=head,
        query=query,
        key=key,
        bos=not no_bos,
        encoding=encoding,
        revision=revision,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
    )
    if output:
        explanation.save(output, roles=not no_roles)
    if json:
        print_json(explanation.to_dict())
        return
    summary = explanation_summary(explanation)
    summary.append(
        f"Open {output} to follow it down the layers." if output else "Add -o why.html for a page to explore."
    )
    print_summary(f"{model}: {len(explanation.tokens):,} tokens", summary)
