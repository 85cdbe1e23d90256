"""The summary of `trace`: the largest effects, and the circuit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from manyheads.report.summaries.blocks import Summary, Table

_SHOWN_NODES = 20
_SHOWN_EDGES = 10
# How far a circuit's faithfulness may lie from 1 for it to do the task, and how far for it to do a part.
_FAITHFUL = 0.2
_PARTLY = 0.5


def trace_summary(traced: Mapping[str, Any]) -> Summary:
    summary: Summary = [_effects(traced), _overall(traced), *_explanations(traced)]
    if traced["circuit"]:
        summary += _circuit(traced["circuit"], traced["edges"])
    return summary + traced["notes"]


def measured_kinds(traced: Mapping[str, Any]) -> list[str]:
    """The kinds of effect that the trace has, from the most general to the most particular."""
    nodes = traced["heads"] + traced["mlps"]
    kinds = ("direct", "patch", "path")
    return [kind for kind in kinds if any(node[f"{kind}_effect"] is not None for node in nodes)]


def verdict(faithfulness: float, error: float | None) -> str:
    """What a faithfulness says of its circuit, as the end of a sentence that names the circuit."""
    distance = abs(1 - faithfulness)
    if faithfulness + 2 * (error or 0) < 1 - _FAITHFUL and distance > _PARTLY:
        return "fails at the task"
    if (error or 0) > _FAITHFUL:
        return "cannot be judged on so few prompts"
    if distance <= _FAITHFUL:
        return "does the task about as the model does"
    if faithfulness > 1:
        return "overshoots the model, since it lacks edges that work against the answer"
    return "fails at the task" if distance > _PARTLY else "does only a part of the task"


def _effects(traced: Mapping[str, Any]) -> Table:
    """The nodes with the largest effects, of either sign. Paths come first where they were asked for."""
    kinds = measured_kinds(traced)
    ranked_by = ["path"] if traced["to"] else kinds
    nodes = sorted(
        traced["heads"] + traced["mlps"] + traced["rest"],
        key=lambda node: -max(abs(node[f"{kind}_effect"] or 0) for kind in ranked_by),
    )
    header = ["Node", *(f"{kind.capitalize()} effect" for kind in kinds)]
    rows = []
    for node in nodes[:_SHOWN_NODES]:
        row = [node["id"], *(with_error(node[f"{kind}_effect"], node[f"{kind}_error"]) for kind in kinds)]
        if traced["positions"]:
            row.append(_largest_at(traced, node[f"{kinds[-1]}_by_position"] or [0]))
        rows.append(row)
    return Table([*header, "Largest at"] if traced["positions"] else header, rows)


def _largest_at(traced: Mapping[str, Any], by_position: Sequence[float]) -> str:
    sizes = [abs(effect) for effect in by_position]
    index = sizes.index(max(sizes))
    position = traced["positions"][index]
    if not sizes[index]:
        return ""
    return position if isinstance(position, str) else f"{traced['tokens'][index]!r} ({position})"


def _overall(traced: Mapping[str, Any]) -> str:
    alone = traced["metric"] in ("probability", "log-probability")
    start = traced["start_token"] or "no special token"
    text = (
        f"The prompts start with {start}. The mean {traced['metric']} is {traced['logit_difference']:.2f}, and "
        f"{'the answer is the likeliest' if alone else 'it is above zero'} on {traced['accuracy']:.0%} of the prompts. "
    )
    if traced["corrupt_logit_difference"] is None:
        return text + "Add a `corrupt` field for patch effects."
    return text + f"On the corrupted prompts it is {traced['corrupt_logit_difference']:.2f}."


def _explanations(traced: Mapping[str, Any]) -> Iterator[str]:
    if traced["rest"]:
        heads, mlps = (sum(node["direct_effect"] or 0 for node in traced[key]) for key in ("heads", "mlps"))
        embed, bias = (node["direct_effect"] for node in traced["rest"])
        yield (
            f"The direct effects add up to the mean: {heads:+.2f} from the heads, {mlps:+.2f} from the MLPs, "
            f"{embed:+.2f} from the embedding and {bias:+.2f} from biases."
        )
    if traced["to"]:
        yield f"A path effect reaches {', '.join(traced['to'])} through no other head."
    if traced["denoise"]:
        yield "Each patch put a clean output into the corrupted run, and its effect is what the metric gained."


def _circuit(circuit: Mapping[str, Any], edges: Sequence[Mapping[str, Any]]) -> Summary:
    measured = circuit["faithfulness"], circuit["faithfulness_error"]
    summary: Summary = [
        f"The circuit has {circuit['edges']:,} of {circuit['total_edges']:,} edges, chosen on "
        f"{len(circuit['chosen_on']):,} prompts. On {len(circuit['measured_on']):,} "
        f"{'prompts' if circuit['chosen_on'] == circuit['measured_on'] else 'others'} its faithfulness is "
        f"{with_error(*measured, '{:.2f}')}, where the whole model has 1 and no edges have 0. "
        f"So it {verdict(*measured)}."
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
        [f"{point['edges']:,}", with_error(point["faithfulness"], point["error"], "{:.2f}")]
        for point in circuit["curve"]
    ]
    if strongest:
        summary.append(Table(["From", "To", "Input", "Score"], strongest, left=3))
    cmd = f"CMD is {circuit['cmd']:.3f}. It is the area between this curve and 1, so the best is 0."
    return [*summary, Table(["Edges", "Faithfulness"], curve, left=0), cmd]


def with_error(mean: float | None, error: float | None, form: str = "{:+.3f}") -> str:
    if mean is None:
        return ""
    return form.format(mean) if error is None else f"{form.format(mean)} ± {form.format(error).lstrip('+')}"
