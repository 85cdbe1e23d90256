"""`manyheads train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text
from manyheads.files.writing.atomic import check_output_folder


def command(
    task: Annotated[str, Option(help="induction, lookup, or text with --data.")] = "induction",
    shapes: Annotated[
        str, Option(help="Runs to compare, as heads or heads:kv_heads, such as 1,4,4:1.")
    ] = "4",
    layers: Annotated[int | None, Option(help="By default 2, or 1 for lookup.")] = None,
    d_model: Annotated[int | None, Option(help="The model's width. By default 64, or 32 for lookup.")] = None,
    steps: Annotated[str | None, Option(metavar="N", help="By default 1000, or 600 for induction.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder for the plot, the history and the models.")
    ] = None,
    overwrite: options.Overwrite = False,
    data: options.Data = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    tokens: options.Tokens = None,
    context: options.Context = None,
    seed: options.Seed = 0,
    seeds: Annotated[int, Option(help="Train each shape this many times, counting up from --seed.")] = 1,
    json: options.Json = False,
) -> None:
    """Train small transformers on the CPU, and watch their heads form."""
    if output is not None:
        check_output_folder(output, overwrite=overwrite, sources=data or ())
    from manyheads.api.train import HISTORY_FILE, PLOT_FILE, train
    from manyheads.report.summaries.train import training_table

    training = train(
        task,
        shapes=shapes,
        layers=layers,
        d_model=d_model,
        steps=steps,
        data=data,
        column=column,
        encoding=encoding,
        tokens=tokens,
        context=context,
        seed=seed,
        seeds=seeds,
    )
    if output is not None:
        training.save(output, overwrite=overwrite)
    result = training.to_dict()
    if json:
        print_json(result)
        return
    print_text(f"{training._title()}\n", bold=True)
    print_table(*training_table(task, training.runs))
    if seeds > 1:
        print_text(f"\nMean ± standard deviation over {seeds} seeds.")
    for note in training.notes:
        print_text(f"\n{note}")
    if output is None:
        print_text("\nAdd -o DIR to keep the plot, the history and the models.")
    else:
        print_text(f"\nWrote {output / PLOT_FILE} and {output / HISTORY_FILE}.")
        print_text(f"To see the heads: manyheads inspect {output / result['runs'][0]['folder']}")
