"""`manyheads compare`."""

from typing import Annotated

from typer import Argument

import manyheads
from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text
from manyheads.report.profiles import profile_rows


def command(
    model: options.Model,
    others: Annotated[list[str], Argument(metavar="OTHER...", help="The models to set beside it.")],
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
    """Put models side by side: quality, size, cache and measured speed."""
    comparison = manyheads.compare(
        model,
        *others,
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
        print_json(comparison.to_dict())
        return
    print_table(("", model, *others), profile_rows([vars(each) for each in comparison.models]))
    text = "your text" if data else "built-in prose"
    print_text(
        f"\nMeasured on {comparison.tokens:,} tokens of {text}. Agreement and divergence are against {model}."
    )
    for note in comparison.notes:
        print_text(note)
