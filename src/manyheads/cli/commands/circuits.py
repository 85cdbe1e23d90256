"""`manyheads circuits`."""

from typing import Annotated

from typer import Option

from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text


def command(
    model: options.Model,
    head: Annotated[
        list[str] | None, Option(metavar="ID", help="Show this head in full. Repeatable.")
    ] = None,
    offset: Annotated[int, Option(help="Under RoPE, how many tokens the key lies behind the query.")] = 0,
    data: options.Data = None,
    column: options.Column = None,
    pair_column: options.PairColumn = None,
    target_column: options.TargetColumn = None,
    tokens: options.Tokens = None,
    context: options.Context = None,
    no_bos: options.NoBos = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Read each head's QK and OV circuits, and find which heads feed which."""
    from manyheads.api.circuits import circuits, summary

    found = circuits(
        model,
        head=" ".join(head) if head else None,
        offset=offset,
        data=data,
        column=column,
        pair_column=pair_column,
        target_column=target_column,
        tokens=tokens,
        context=context,
        bos=not no_bos,
        device=device,
        dtype=dtype,
        seed=seed,
        trust_remote_code=trust_remote_code,
    )
    if json:
        print_json(found.to_dict())
        return
    print_text(model, bold=True)
    for header, rows in summary(found):
        print_text("")
        print_table(header, rows, left=2)
    for note in found.notes:
        print_text(f"\n{note}")
