"""`manyheads circuits`."""

from typing import Annotated, Any

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.printing import print_json
from manyheads.cli.summaries import print_summary
from manyheads.heads import parse_heads
from manyheads.report.summaries.circuits import circuits_summary


@options.with_shared_flags(without="label_column")
def command(
    model: options.Model,
    head: Annotated[
        list[str] | None, Option(metavar="ID", help="Show this head in full. Repeatable.")
    ] = None,
    offset: Annotated[int, Option(help="Under RoPE, how many tokens the key lies behind the query.")] = 0,
    no_bos: options.NoBos = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Read each head's QK and OV circuits, and find which heads feed which."""
    parse_heads(" ".join(head or ()))  # a bad id is refused before torch is imported
    found = manyheads.circuits(
        model, head=" ".join(head) if head else None, offset=offset, bos=not no_bos, **shared
    )
    if json:
        print_json(found.to_dict())
    else:
        print_summary(model, circuits_summary(found.to_dict()))
