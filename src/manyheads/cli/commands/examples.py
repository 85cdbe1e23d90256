"""`manyheads examples`."""

from typing import Annotated, Any

from typer import Option

from manyheads.cli import options
from manyheads.cli.printing import print_json
from manyheads.cli.summaries import print_summary
from manyheads.errors import ManyheadsError
from manyheads.heads import parse_heads
from manyheads.report.summaries.examples import examples_summary


@options.with_shared_flags()
def command(
    model: options.Model,
    head: Annotated[list[str], Option(metavar="ID", help="The head, such as L5H5.")],
    top: Annotated[int, Option(metavar="N", min=1, help="How many passages to show.")] = 10,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Show the passages of a text where one head matters most."""
    heads = parse_heads(" ".join(head))
    if len(heads) != 1:
        raise ManyheadsError(
            f"--head takes one head, such as L5H5, not {len(heads)}; run the command once for each"
        )
    from manyheads.api.examples import examples

    found = examples(model, head=str(heads[0]), top=top, **shared)
    if json:
        print_json(found.to_dict())
    else:
        print_summary(
            f"{found.head} of {model}, over {found.tokens:,} tokens", examples_summary(found.to_dict())
        )
