"""`manyheads window`."""

from functools import partial
from typing import Annotated, Any

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.edits import Output, Prompts, run_edit


@options.with_shared_flags(without="context")
def command(
    model: options.Model,
    output: Output,
    cache: Annotated[str | None, Option(metavar="SHARE", help="Keep this share of the cache: 25%.")] = None,
    max_drop: Annotated[
        str | None,
        Option(metavar="SHARE", help="Or keep as little as this rise in perplexity allows: 2%."),
    ] = None,
    context: Annotated[
        str | None,
        Option(metavar="N", help="The length of text at which the cache is counted; 2,048 by default."),
    ] = None,
    bits: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="The bits that a head's far past may have, where 0 drops it: 0,2,4. All by default.",
        ),
    ] = None,
    prompts: Prompts = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Shrink the cache: each KV head keeps its first and recent tokens exactly, and the rest in few bits.

    No weight changes. An interrupted run resumes when the same command is given again.
    """
    edit = partial(
        manyheads.window,
        model,
        cache=cache,
        max_drop=max_drop,
        context=context,
        bits=bits,
        prompts=prompts,
        **shared,
    )
    run_edit(edit, [model], output, overwrite=overwrite, json=json)
