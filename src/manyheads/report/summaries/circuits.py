"""The summary of `circuits`."""

from collections.abc import Mapping, Sequence
from heapq import nlargest
from itertools import combinations
from typing import Any

from manyheads.report.summaries.blocks import Summary, Table

_ROWS = 10
_FEW = 5
_LEAST_SHARE = 0.2


def circuits_summary(circuits: Mapping[str, Any]) -> Summary:
    """A few heads in full, or else the strongest links and copiers; then induction circuits and alike heads."""
    heads = circuits["heads"]
    if len(heads) <= _FEW:
        tables = [_one_head(head, circuits["chance"]) for head in heads]
    else:
        tables = [_strongest_links(heads, circuits["chance"]), _copiers_and_suppressors(heads)]
    tables.append(_induction(circuits["induction_circuits"]))
    tables.append(_most_alike(circuits["likeness"], {head["id"] for head in heads}))
    return [*(table for table in tables if table.rows), *circuits["notes"]]


def _one_head(head: Mapping[str, Any], chance: float) -> Table:
    cells = {
        "OV norm": [f"{head['ov_norm']:.3g}"],
        "Copying": [] if head["ov_copying"] is None else [f"{head['ov_copying']:+.2f}"],
        "QK spectrum": [f"{value:.3g}" for value in head["qk_spectrum"]],
        "OV spectrum": [f"{value:.3g}" for value in head["ov_spectrum"]],
        "Looks for": [f"{query} → {key}" for query, key in head["looks_for"]],
        "Writes": [f"{seen} → {raised}" for seen, raised in head["writes"]],
        "Suppresses": [f"{seen} → {lowered}" for seen, lowered in head["suppresses"]],
    }
    if head["promotes_attended"] is not None:
        cells["The attended word"] = [
            f"promoted for {head['promotes_attended']:.0%} of words",
            f"suppressed for {head['suppresses_attended']:.0%}",
        ]
    for title, ports in (("{} reads", head["composes_with"]), ("Feeds {} of", head["feeds"])):
        for port, partners in ports.items():
            cells[title.format(port.upper())] = ["{id} {score:.3f}".format(**partner) for partner in partners]
    rows = [[name, ", ".join(values[:_FEW])] for name, values in cells.items() if values]
    return Table([head["id"], ""], [*rows, ["Chance", f"{chance:.3f}"]], left=2)


def _strongest_links(heads: Sequence[Mapping[str, Any]], chance: float) -> Table:
    links = [
        (partner["score"], f"{partner['id']} → {head['id']}", port.upper())
        for head in heads
        for port, partners in head["composes_with"].items()
        for partner in partners[:_ROWS]
    ]
    rows = [[link, port, f"{score:.3f}"] for score, link, port in sorted(links, reverse=True)[:_ROWS]]
    return Table(["Strongest links", "Into", f"Composition (chance {chance:.3f})"], rows, left=2)


def _copiers_and_suppressors(heads: Sequence[Mapping[str, Any]]) -> Table:
    rows = []
    for verb in ("promotes", "suppresses"):
        shares = {head["id"]: head[f"{verb}_attended"] or 0 for head in heads}
        strongest = nlargest(_FEW, shares, key=shares.__getitem__)
        named = [f"{head} {shares[head]:.0%}" for head in strongest if shares[head] >= _LEAST_SHARE]
        if named:
            rows.append([verb.capitalize(), ", ".join(named)])
    return Table(["The attended word", "Heads, and for what share of words"], rows, left=2)


def _induction(circuits: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        ["{upstream} → {downstream}".format(**circuit), "yes" if circuit["confirmed"] else "no"]
        + [f"{circuit[name]:.3f}" for name in ("composition", "induction", "ablated")]
        for circuit in circuits[:_ROWS]
    ]
    return Table(
        ["Induction circuit", "Confirmed", "K-composition", "Induction", "Upstream ablated"], rows, left=2
    )


def _most_alike(likeness: Mapping[str, Any], asked: set[str]) -> Table:
    pairs = [
        (layer["output"][row][column], layer["pattern"][row][column], first, second)
        for layer in likeness.values()
        for (row, first), (column, second) in combinations(enumerate(layer["heads"]), 2)
        if first in asked or second in asked
    ]
    rows = [
        [*heads, f"{output:.2f}", f"{pattern:.2f}"] for output, pattern, *heads in sorted(pairs, reverse=True)
    ]
    return Table(["Most alike", "And", "In output", "In pattern"], rows[:_FEW], left=2)
