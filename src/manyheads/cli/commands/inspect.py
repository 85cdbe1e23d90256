"""`manyheads inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import manyheads
from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text
from manyheads.files.atomic import check_writable

if TYPE_CHECKING:
    from manyheads.api.census import Census

_LISTED, _RELATIONS = 6, 20


@options.with_shared_flags()
def command(
    model: options.Model,
    text: Annotated[list[str] | None, Option(help="A sentence to show in the page. Repeatable.")] = None,
    target: Annotated[list[str] | None, Option(help="An encoder-decoder's output for each --text.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="Where the page goes.")] = Path("report.html"),
    csv: Annotated[Path | None, Option(help="Also write one row a head to this file.")] = None,
    treebank: Annotated[Path | None, Option(help="Score syntax on this CoNLL-U file.")] = None,
    coref: Annotated[Path | None, Option(help="Score coreference on this table, laid out like GAP.")] = None,
    rank: Annotated[
        list[str] | None, Option(metavar="METHOD", help="Add ablation, solo, michel or lrp. Repeatable.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(help="Add each head's effect on these prompts, as in trace.")
    ] = None,
    no_bos: options.NoBos = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Measure every head's roles, importance and circuits, and write a page to explore them."""
    for path in filter(None, (output, csv)):
        check_writable(path)
    census = manyheads.inspect(
        model,
        text=text,
        target=target,
        treebank=treebank,
        coref=coref,
        rank=rank,
        prompts=prompts,
        bos=not no_bos,
        **shared,
    )
    census.save(output)
    if csv:
        census.save_csv(csv)
    if json:
        print_json(census.to_dict())
    else:
        print_text(f"{model}: {len(census.heads)} heads\n", bold=True)
        _summarise(census)
        if treebank and census.syntax:
            _print_syntax(census)
        if coref and (best := census.coreference):
            print_text(
                f"\nCoreference: {best.head} is right on {best.accuracy:.1%} of {best.count:,} pronouns, and the "
                f"nearer candidate on {best.baseline:.1%}."
            )
        for note in census.notes:
            print_text(f"\n{note}")
        print_text(f"\nOpen {output} to explore them.")


def _summarise(census: "Census") -> None:
    from manyheads.analysis.roles.catalogue import ROLES

    measured = [role for role in ROLES if any(role in head.scores for head in census.heads)]
    holders = {ROLES[role].title: census.with_role(role) for role in measured}
    rows = [(title, f"{len(ids):>5}", _first_few(ids)) for title, ids in holders.items()]
    print_table(("Role", "Heads", "Clearest first"), rows, left=3)
    ranked = sorted(
        (head for head in census.heads if head.importance), key=lambda head: -(head.importance or 0)
    )
    if ranked:
        print_text(f"\nMost important: {' '.join(head.id for head in ranked[:_LISTED])}")


def _print_syntax(census: "Census") -> None:
    rows = [
        (
            relation,
            best.head,
            best.direction,
            f"{best.accuracy:.1%}",
            f"{best.baseline:.1%}",
            f"{best.count:,}",
        )
        for relation, best in list(census.syntax.items())[:_RELATIONS]
    ]
    print_text("")
    print_table(("Relation", "Best head", "Direction", "Accuracy", "Fixed offset", "Arcs"), rows, left=3)


def _first_few(ids: list[str]) -> str:
    return " ".join(ids[:_LISTED]) + " …" * (len(ids) > _LISTED)
