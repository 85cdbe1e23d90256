"""`manyheads prune`."""

from functools import partial
from typing import Annotated, Any, Literal

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.edits import Output, Prompts, Runtime, run_edit

_AMOUNT = "How much (give one)"


@options.with_shared_flags()
def command(
    model: options.Model,
    output: Output,
    remove: Annotated[
        str | None,
        Option(metavar="SHARE", help="A share of the heads: 25% or 0.25.", rich_help_panel=_AMOUNT),
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="N", help="Heads to keep in the whole model.", rich_help_panel=_AMOUNT)
    ] = None,
    remove_heads: Annotated[
        list[str] | None, Option(metavar="IDS", help="These heads: L0H1,L3H2.", rich_help_panel=_AMOUNT)
    ] = None,
    max_drop: Annotated[
        str | None,
        Option(
            metavar="SHARE",
            help="As many as cost this many points of accuracy, or this rise in perplexity: 1%.",
            rich_help_panel=_AMOUNT,
        ),
    ] = None,
    uniform: Annotated[
        bool, Option("--uniform", help="Keep the same count in every layer, for stock loaders.")
    ] = False,
    method: Annotated[
        Literal["surgeon", "gates"], Option(help="Choose heads in closed form, or by learning L0 gates.")
    ] = "surgeon",
    fit: Annotated[
        Literal["none", "quick", "layers", "full"],
        Option(help="Slice only; repair in closed form; add steps on each layer; or on the whole model too."),
    ] = "full",
    for_runtime: Runtime = None,
    prompts: Prompts = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Remove heads, repair the rest, and save a checkpoint that loads without manyheads.

    An interrupted run resumes when the same command is given again.
    """
    named = None if remove_heads is None else ",".join(remove_heads)
    edit = partial(
        manyheads.prune,
        model,
        uniform=uniform,
        method=method,
        fit=fit,
        for_runtime=for_runtime,
        prompts=prompts,
        **shared,
    )
    edit = partial(edit, remove=remove, keep=keep, remove_heads=named, max_drop=max_drop)
    run_edit(edit, [model], output, overwrite=overwrite, json=json)
