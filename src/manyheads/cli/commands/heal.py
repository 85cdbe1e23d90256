"""`manyheads heal`."""

from typing import Annotated, Literal

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.edits import Output, run_edit


def command(
    model: options.Model,
    output: Output,
    teacher: Annotated[str, Option(metavar="MODEL", help="The model that it was made from.")],
    steps: Annotated[str, Option(metavar="N", help="Gradient steps, of 512 tokens each.")] = "200",
    weights: Annotated[Literal["attention", "all"], Option(help="Which weights learn.")] = "attention",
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
    """Distil an edited model from its original.

    An interrupted run resumes when the same command is given again.
    """
    run_edit(
        lambda resume: manyheads.heal(
            model,
            teacher=teacher,
            steps=steps,
            weights=weights,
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
        [model, teacher],
        output,
        overwrite=overwrite,
        json=json,
    )
