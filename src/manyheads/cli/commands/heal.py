"""`manyheads heal`."""

from functools import partial
from typing import Annotated, Any, Literal

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.edits import Output, Prompts, run_edit


@options.with_shared_flags()
def command(
    model: options.Model,
    output: Output,
    teacher: Annotated[str, Option(metavar="MODEL", help="The model that it was made from.")],
    steps: Annotated[str, Option(metavar="N", help="Gradient steps, of 512 tokens each.")] = "200",
    weights: Annotated[Literal["attention", "all"], Option(help="Which weights learn.")] = "attention",
    prompts: Prompts = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Distil an edited model from its original.

    An interrupted run resumes when the same command is given again.
    """
    edit = partial(
        manyheads.heal, model, teacher=teacher, steps=steps, weights=weights, prompts=prompts, **shared
    )
    run_edit(edit, [model, teacher], output, overwrite=overwrite, json=json)
