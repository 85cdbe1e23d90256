"""The summary of `rank`: the two ends of the ranking, and the curve."""

from collections.abc import Mapping, Sequence
from typing import Any

from manyheads.analysis.importance.registry import METHODS
from manyheads.report.profiles import profile_rows
from manyheads.report.summaries.blocks import Summary, Table

_SHOWN = 15


def ranking_summary(ranking: Mapping[str, Any]) -> Summary:
    rows = [
        [head["id"], str(rank), f"{head['importance']:.3g}"] for rank, head in enumerate(ranking["heads"], 1)
    ]
    if len(rows) > 2 * _SHOWN:
        rows[_SHOWN:-_SHOWN] = [["…", "", ""]]
    meaning = METHODS[ranking["method"]].meaning.format(
        "zero" if ranking["ablation"] == "zero" else "the mean"
    )
    curve = _curve(ranking["curve"]) if ranking["curve"] else []
    return [Table(["Head", "Rank", ranking["method"]], rows), meaning, *curve, *ranking["notes"]]


def _curve(points: Sequence[Mapping[str, Any]]) -> Summary:
    titles, *columns = zip(
        *profile_rows([point["pruned"] or point["masked"] for point in points]), strict=True
    )
    rows = [(f"{point['share']:.0%}", *cells) for point, cells in zip(points, columns, strict=True)]
    treatment = "pruned and repaired" if points[0]["pruned"] else "masked"
    return [f"On held-out text, {treatment}:", Table(("Removed", *titles), rows)]
