"""The summary of `compare --heads`: the heads that changed most, and every change of role."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from manyheads.analysis.roles.registry import ROLES
from manyheads.report.summaries.blocks import Summary, Table

_ROWS = 10
_MEASURES = ("pattern_change", "qk_change", "ov_change")
_UNCHANGED = 5e-4  # what rounds to 0.0%
_MEANING = (
    "Pattern is the share of a head's attention that goes elsewhere on the same tokens. QK and OV are the changes in "
    "its two maps, as a share of their size. A pattern also changes when only the layers below it do."
)

Change = Mapping[str, Any]


def changes_summary(changes: Sequence[Change]) -> Summary:
    summary: Summary = []
    for model, heads in groupby(changes, itemgetter("model")):
        summary += _one_model(model, list(heads))
    return [*summary, _MEANING] if summary else []


def _one_model(model: str, heads: Sequence[Change]) -> Iterator[Table | str]:
    kept = [head for head in heads if head["status"] == "kept"]
    changed = [head for head in kept if any((head[key] or 0) >= _UNCHANGED for key in _MEASURES)]
    sentences = [
        f"{model} has {len(kept)} heads in common with the first model, and {len(changed)} of them changed."
    ]
    for status in ("removed", "added"):
        ids = [head["id"] for head in heads if head["status"] == status]
        more = f" and {len(ids) - _ROWS} more" if len(ids) > _ROWS else ""
        if ids:
            sentences.append(f"{status.capitalize()}: {', '.join(ids[:_ROWS])}{more}.")
    yield " ".join(sentences)

    if changed:
        rows = [[head["id"], *(_shown(head[key], ".1%") for key in _MEASURES)] for head in changed[:_ROWS]]
        yield Table(["Changed most", "Pattern", "QK", "OV"], rows)
    roles = [
        [head["id"], _role_change(head, role), *(_shown(score, ".2f") for score in scores)]
        for head in heads
        for role, scores in head["role_scores"].items()
        if (role in head["roles_before"]) != (role in head["roles_after"])
    ]
    if roles:
        yield Table(["Head", "Role", "Score before", "After"], roles, left=2)


def _role_change(head: Change, role: str) -> str:
    verb = "gained" if role in head["roles_after"] else "lost"
    return f"{verb} {ROLES[role].title.lower()}"


def _shown(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
