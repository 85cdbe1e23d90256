"""The summary of `inspect`."""

from collections.abc import Mapping
from typing import Any

from manyheads.analysis.roles.registry import ROLES
from manyheads.report.summaries.blocks import Summary, Table

_LISTED = 6
_RELATIONS = 20


def census_summary(
    census: Mapping[str, Any], heads_by_role: Mapping[str, list[str]], *, syntax: bool, coreference: bool
) -> Summary:
    """`syntax` and `coreference` add the best heads for each."""
    rows = [
        (ROLES[role].title, f"{len(ids):>5}", " ".join(ids if len(ids) <= _LISTED else [*ids[:_LISTED], "…"]))
        for role, ids in heads_by_role.items()
        if any(role in head["scores"] for head in census["heads"])
    ]
    summary: Summary = [Table(("Role", "Heads", "Clearest first"), rows, left=3)]
    ranked = sorted(
        (head for head in census["heads"] if head["importance"]), key=lambda head: -head["importance"]
    )
    if ranked:
        summary.append(f"Most important: {' '.join(head['id'] for head in ranked[:_LISTED])}")
    if syntax and census["syntax"]:
        summary.append(_relations(census["syntax"]))
    if coreference and census["coreference"]:
        summary.append(
            "Coreference: {head} is right on {accuracy:.1%} of {count:,} pronouns, and the nearer candidate on "
            "{baseline:.1%}.".format(**census["coreference"])
        )
    return [*summary, *census["notes"]]


def _relations(syntax: Mapping[str, Any]) -> Table:
    cells = "{head}", "{direction}", "{accuracy:.1%}", "{baseline:.1%}", "{count:,}"
    rows = [(relation, *(cell.format(**best) for cell in cells)) for relation, best in syntax.items()]
    header = "Relation", "Best head", "Direction", "Accuracy", "Fixed offset", "Arcs"
    return Table(header, rows[:_RELATIONS], left=3)
