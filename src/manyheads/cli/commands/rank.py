"""`manyheads rank`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text
from manyheads.files.atomic import check_writable
from manyheads.report.profiles import profile_rows


@options.with_shared_flags()
def command(
    model: options.Model,
    method: Annotated[str, Option(help="fisher, ablation, solo, michel, lrp or ov-norm.")] = "fisher",
    ablation: Annotated[
        Literal["mean", "zero"], Option(help="What replaces an ablated head's output.")
    ] = "mean",
    curve: Annotated[
        bool, Option("--curve", help="Plot quality against the share of heads removed.")
    ] = False,
    output: Annotated[Path, Option("--output", "-o", help="Where the curve's PNG goes.")] = Path("curve.png"),
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Rank the heads by how much they matter."""
    from manyheads.api.rank import rank, summary

    if curve:
        check_writable(output)
    ranking = rank(
        model,
        method=method,
        ablation=ablation,
        curve=curve,
        **shared,
    )
    if curve:
        ranking.save_curve(output)
    if json:
        print_json(ranking.to_dict())
        return
    header, rows, notes = summary(ranking)
    print_text(f"{model}: {len(ranking.heads)} heads\n", bold=True)
    print_table(header, rows)
    for note in notes:
        print_text(f"\n{note}")
    if ranking.curve:
        qualities = [vars(point.pruned or point.masked) for point in ranking.curve]
        titles, *columns = zip(*profile_rows(qualities), strict=True)
        print_text(f"\nOn held-out text, {'pruned and repaired' if ranking.curve[0].pruned else 'masked'}:\n")
        print_table(
            ("Removed", *titles),
            [(f"{point.share:.0%}", *cells) for point, cells in zip(ranking.curve, columns, strict=True)],
        )
        print_text(f"\nThe plot is in {output}.")
