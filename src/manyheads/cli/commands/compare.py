"""`manyheads compare`."""

from typing import Annotated, Any

from typer import Argument, Option

import manyheads
from manyheads.cli import options
from manyheads.cli.edits import Prompts
from manyheads.cli.printing import print_json, print_table, print_text
from manyheads.cli.summaries import print_summary
from manyheads.report.profiles import profile_rows, sample_rows
from manyheads.report.summaries.changes import changes_summary


@options.with_shared_flags()
def command(
    model: options.Model,
    others: Annotated[list[str], Argument(metavar="OTHER...", help="The models to set beside it.")],
    prompts: Prompts = None,
    heads: Annotated[
        bool, Option("--heads", help="Also say which heads changed, in weights, patterns and roles.")
    ] = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Put models side by side: quality, abilities, size, cache and measured speed."""
    comparison = manyheads.compare(model, *others, prompts=prompts, heads=heads, **shared)
    if json:
        print_json(comparison.to_dict())
        return
    profiles = [vars(compared) for compared in comparison.models]
    print_table(("", model, *others), profile_rows(profiles))
    samples = sample_rows(profiles)
    if samples:
        print_text("")
        print_table(("Prompt", model, *others), samples, left=len(samples[0]))
    if comparison.heads:
        print_text("")
        print_summary("Heads", changes_summary(comparison.to_dict()["heads"]))
    text = "your text" if shared["data"] else "built-in prose"
    print_text(
        f"\nMeasured on {comparison.tokens:,} tokens of {text}. Agreement and divergence are against {model}."
    )
    for note in comparison.notes:
        print_text(note)
    for warning in comparison.warnings:
        print_text(f"\nWarning. {warning}", bold=True)
