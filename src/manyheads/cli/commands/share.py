"""`manyheads share`."""

from typing import Annotated, Literal

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.edits import Output, run_edit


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
        Literal["none", "quick", "full"] | None, Option(help="As in prune; full, or none after mean.")
    ] = None,
    data: options.Data = None,
    column: options.Column = None,
    pair_column: options.PairColumn = None,
    target_column: options.TargetColumn = None,
    label_column: options.LabelColumn = None,
    tokens: options.Tokens = None,
    context: options.Context = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Share keys and values among heads: MHA to GQA or MQA, or GQA to fewer KV heads.

    An interrupted run resumes when the same command is given again.
    """
    run_edit(
        lambda resume: manyheads.share(
            model,
            kv_heads=kv_heads,
            cache=cache,
            method=method,
            fit=fit,
            data=data,
            column=column,
            pair_column=pair_column,
            target_column=target_column,
            label_column=label_column,
            tokens=tokens,
            context=context,
            resume=resume,
            device=device,
            dtype=dtype,
            seed=seed,
            trust_remote_code=trust_remote_code,
        ),
        [model],
        output,
        overwrite=overwrite,
        json=json,
    )
