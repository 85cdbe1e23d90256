"""The summary of `trace`: the largest effects, and the circuit."""

from collections.abc import Mapping, Sequence
from typing import Any

from manyheads.report.summaries.blocks import Summary, Table

_SHOWN_NODES = 20
_SHOWN_EDGES = 10


def trace_summary(traced: Mapping[str, Any]) -> Summary:
    summary: Summary = [_effects(traced), _overall(traced)]
    if traced["circuit"]:
        summary += _circuit(traced["circuit"], traced["edges"])
    return summary + traced["notes"]


def _effects(traced: Mapping[str, Any]) -> Table:
    """The heads and MLPs with the largest effects, of either sign."""
    nodes = sorted(
        traced["heads"] + traced["mlps"],
        key=lambda node: -max(abs(node["direct_effect"] or 0), abs(node["patch_effect"] or 0)),
    )
    header = ["Head or MLP", "Direct effect", "Patch effect"]
    if traced["positions"]:
        header.append("Largest at")
    rows = []
    for node in nodes[:_SHOWN_NODES]:
        row = [
            node["id"],
            *(_with_error(node[f"{kind}_effect"], node[f"{kind}_error"]) for kind in ("direct", "patch")),
        ]
        if traced["positions"]:
            sizes = [abs(effect) for effect in node["patch_by_position"]]
            index = sizes.index(max(sizes))
            row.append(f"{traced['tokens'][index]!r} ({traced['positions'][index]})" if sizes[index] else "")
        rows.append(row)
    return Table(header, rows)


def _overall(traced: Mapping[str, Any]) -> str:
    text = (
        f"The mean {traced['metric']} is {traced['logit_difference']:.2f}, and it is above zero on "
        f"{traced['accuracy']:.0%} of the prompts. "
    )
    if traced["corrupt_logit_difference"] is None:
        return text + "Add a `corrupt` field for patch effects."
    return text + f"On the corrupted prompts it is {traced['corrupt_logit_difference']:.2f}."


def _circuit(circuit: Mapping[str, Any], edges: Sequence[Mapping[str, Any]]) -> Summary:
    faithfulness = _with_error(circuit["faithfulness"], circuit["faithfulness_error"], "{:.2f}")
    summary: Summary = [
        f"The circuit has {circuit['edges']:,} of {circuit['total_edges']:,} edges, chosen on "
        f"{len(circuit['chosen_on']):,} prompts. On {len(circuit['measured_on']):,} "
        f"{'prompts' if circuit['chosen_on'] == circuit['measured_on'] else 'others'} its faithfulness is "
        f"{faithfulness}, where the whole model has 1 and no edges have 0."
    ]
    if circuit["heads"]:
        summary.append(
            f"Its strongest heads, of {len(circuit['heads'])}: {' '.join(circuit['heads'][:_SHOWN_NODES])}"
        )
    strongest = [
        [edge["from"], edge["to"], edge["input"] or "", f"{edge['score']:+.3f}"]
        for edge in edges[:_SHOWN_EDGES]
    ]
    curve = [
        [f"{point['edges']:,}", _with_error(point["faithfulness"], point["error"], "{:.2f}")]
        for point in circuit["curve"]
    ]
    if strongest:
        summary.append(Table(["From", "To", "Input", "Score"], strongest, left=3))
    return [*summary, Table(["Edges", "Faithfulness"], curve, left=0)]


def _with_error(mean: float | None, error: float | None, form: str = "{:+.3f}") -> str:
    if mean is None:
        return ""
    return form.format(mean) if error is None else f"{form.format(mean)} ± {form.format(error).lstrip('+')}"
