"""`manyheads rank`."""

from typing import Annotated, Literal

from typer import Option

from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text


def command(
    model: options.Model,
    method: Annotated[str, Option(help="fisher, ablation, solo, michel, lrp or ov-norm.")] = "fisher",
    ablation: Annotated[
        Literal["mean", "zero"], Option(help="What replaces an ablated head's output.")
    ] = "mean",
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
    json: options.Json = False,
) -> None:
    """Rank the heads by how much they matter."""
    from manyheads.api.rank import rank, summary

    ranking = rank(
        model,
        method=method,
        ablation=ablation,
        data=data,
        column=column,
        pair_column=pair_column,
        target_column=target_column,
        label_column=label_column,
        tokens=tokens,
        context=context,
        device=device,
        dtype=dtype,
        seed=seed,
        trust_remote_code=trust_remote_code,
    )
    if json:
        print_json(ranking.to_dict())
        return
    header, rows, notes = summary(ranking)
    print_text(f"{model}: {len(ranking.heads)} heads\n", bold=True)
    print_table(header, rows)
    for note in notes:
        print_text(f"\n{note}")
