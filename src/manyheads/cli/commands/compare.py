"""`manyheads compare`."""

from typing import Annotated, Any

from typer import Argument

import manyheads
from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text
from manyheads.report.profiles import profile_rows


@options.with_shared_flags()
def command(
    model: options.Model,
    others: Annotated[list[str], Argument(metavar="OTHER...", help="The models to set beside it.")],
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Put models side by side: quality, size, cache and measured speed."""
    comparison = manyheads.compare(model, *others, **shared)
    if json:
        print_json(comparison.to_dict())
        return
    print_table(("", model, *others), profile_rows([vars(compared) for compared in comparison.models]))
    text = "your text" if shared["data"] else "built-in prose"
    print_text(
        f"\nMeasured on {comparison.tokens:,} tokens of {text}. Agreement and divergence are against {model}."
    )
    for note in comparison.notes:
        print_text(note)
