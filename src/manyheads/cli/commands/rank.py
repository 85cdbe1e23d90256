"""`manyheads rank`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import manyheads
from manyheads.analysis.importance.registry import DEFAULT_METHOD, METHODS, method_named
from manyheads.cli import options
from manyheads.cli.printing import print_json
from manyheads.cli.summaries import print_summary
from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import check_writable
from manyheads.files.writing.outputs import check_outputs
from manyheads.report.summaries.ranking import ranking_summary


@options.with_shared_flags()
def command(
    model: options.Model,
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS)}.")] = DEFAULT_METHOD,
    ablation: Annotated[
        Literal["mean", "zero"], Option(help="What replaces an ablated head's output.")
    ] = "mean",
    curve: Annotated[
        bool, Option("--curve", help="Plot quality against the share of heads removed.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The curve's PNG; curve.png by default.")
    ] = None,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Rank the heads by how much they matter."""
    method_named(method)
    if output and not curve:
        raise ManyheadsError("-o names the curve's PNG, so add --curve; for the ranking itself, use --json")
    output = output or Path("curve.png")
    if curve:
        check_outputs([output], [model, shared.get("data")])
        check_writable(output)
    ranking = manyheads.rank(model, method=method, ablation=ablation, curve=curve, **shared)
    summary = ranking_summary(ranking.to_dict())
    if curve:
        ranking.save_curve(output)
        summary.append(f"The plot is in {output}.")
    if json:
        print_json(ranking.to_dict())
    else:
        print_summary(f"{model}: {len(ranking.heads)} heads", summary)
