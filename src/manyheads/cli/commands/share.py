"""`manyheads share`."""

from functools import partial
from typing import Annotated, Any, Literal

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.edits import Output, Prompts, Runtime, run_edit


@options.with_shared_flags()
def command(
    model: options.Model,
    output: Output,
    kv_heads: Annotated[
        str | None, Option(metavar="N", help="KV heads a layer; divides the present count.")
    ] = None,
    cache: Annotated[
        str | None, Option(metavar="SHARE", help="Or keep this share of the cache, unevenly: 40%.")
    ] = None,
    method: Annotated[
        Literal["fit", "mean"], Option(help="Search and merge, or average neighbours.")
    ] = "fit",
    fit: Annotated[
        Literal["none", "quick", "layers", "full"] | None,
        Option(help="As in prune; full, or none after mean."),
    ] = None,
    for_runtime: Runtime = None,
    prompts: Prompts = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Share keys and values among heads: MHA to GQA or MQA, or GQA to fewer KV heads.

    An interrupted run resumes when the same command is given again.
    """
    edit = partial(
        manyheads.share,
        model,
        kv_heads=kv_heads,
        cache=cache,
        method=method,
        fit=fit,
        for_runtime=for_runtime,
        prompts=prompts,
        **shared,
    )
    run_edit(edit, [model], output, overwrite=overwrite, json=json)
