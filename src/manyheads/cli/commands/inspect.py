"""`manyheads inspect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import manyheads
from manyheads.analysis.importance.registry import METHODS, method_named
from manyheads.analysis.roles.registry import ROLES
from manyheads.cli import options
from manyheads.cli.printing import print_json
from manyheads.cli.summaries import print_summary
from manyheads.files.writing.atomic import check_writable
from manyheads.files.writing.outputs import check_outputs
from manyheads.report.summaries.census import census_summary


@options.with_shared_flags()
def command(
    model: options.Model,
    text: Annotated[list[str] | None, Option(help="A sentence to show in the page. Repeatable.")] = None,
    target: Annotated[list[str] | None, Option(help="An encoder-decoder's output for each --text.")] = None,
    image: Annotated[Path | None, Option(help="For a vision model, an image to show in the page.")] = None,
    audio: Annotated[Path | None, Option(help="For a speech model, a recording to show in the page.")] = None,
    show_data: Annotated[
        bool, Option("--show-data", help="Put passages, images or recordings of --data into the page.")
    ] = False,
    output: Annotated[Path, Option("--output", "-o", help="Where the page goes.")] = Path("report.html"),
    csv: Annotated[Path | None, Option(help="Also write one row a head to this file.")] = None,
    treebank: Annotated[Path | None, Option(help="Score syntax on this CoNLL-U file.")] = None,
    coref: Annotated[Path | None, Option(help="Score coreference on this table, laid out like GAP.")] = None,
    rank: Annotated[
        list[str] | None, Option(metavar="METHOD", help=f"Add one of {', '.join(METHODS)}. Repeatable.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(help="Add each head's effect on these prompts, as in trace.")
    ] = None,
    no_bos: options.NoBos = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Measure every head's roles, importance and circuits, and write a page to explore them."""
    for method in rank or ():
        method_named(method)
    check_outputs([output, csv], [model, shared.get("data"), image, audio, treebank, coref, prompts])
    for path in filter(None, (output, csv)):
        check_writable(path)
    census = manyheads.inspect(
        model,
        text=text,
        target=target,
        image=image,
        audio=audio,
        show_data=show_data,
        treebank=treebank,
        coref=coref,
        rank=rank,
        prompts=prompts,
        bos=not no_bos,
        **shared,
    )
    census.save(output)
    if csv:
        census.save_csv(csv)
    if json:
        print_json(census.to_dict())
        return
    heads_by_role = {role: census.with_role(role) for role in ROLES}
    summary = census_summary(census.to_dict(), heads_by_role, syntax=bool(treebank), coreference=bool(coref))
    print_summary(f"{model}: {len(census.heads)} heads", [*summary, f"Open {output} to explore them."])


command.__doc__ = f"{command.__doc__}\n\nThe roles are {', '.join(ROLES)}."
