"""The figures of a trace."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from manyheads.errors import ManyheadsError
from manyheads.report.escaping import visible
from manyheads.report.plots.circuit import circuit_plot
from manyheads.report.plots.figures import COLOURS, add_legend, draw_bars, grid_map, head_map, new_figure
from manyheads.report.summaries.trace import measured_kinds, verdict, with_error

Traced = Mapping[str, Any]

_NODES_BY_POSITION = 20
_MOST_POSITIONS = 18
_LABEL_LETTERS = 14
_DRAWN_EDGES = 20


def available_plots(
    traced: Traced, parts: Mapping[int, Sequence[int]], edges: int | None
) -> dict[str, Callable[[], Figure]]:
    """The figures that this trace has the numbers for, with the default one first."""
    kinds = measured_kinds(traced)[::-1]
    plots: dict[str, Callable[[], Figure]] = {
        f"{kind}_effect": partial(_by_head, traced, kind) for kind in kinds
    }
    if traced["mlps"]:
        plots["mlps"] = partial(_by_mlp, traced, kinds)
    if traced["positions"]:
        plots["positions"] = partial(_by_position, traced, kinds[0])
    if traced["circuit"]:
        plots["faithfulness"] = partial(_faithfulness, traced)
        plots["circuit"] = partial(_circuit, traced, parts, edges)
    return plots


def _label(traced: Traced, kind: str) -> str:
    return f"{kind.capitalize()} effect ({traced['metric']})"


def _by_head(traced: Traced, kind: str) -> Figure:
    values = {head["id"]: head[f"{kind}_effect"] for head in traced["heads"]}
    into = f" into {', '.join(traced['to'])}" if kind == "path" else ""
    return head_map(values, _label(traced, kind), f"{kind.capitalize()} effects{into} in {traced['model']}")


def _by_mlp(traced: Traced, kinds: list[str]) -> Figure:
    height = 0.5 + 0.125 * len(traced["mlps"])
    figure, panels = new_figure(f"The MLPs of {traced['model']}", len(kinds), height=height)
    for axes, kind in zip(panels, kinds, strict=True):
        mlps = [mlp for mlp in traced["mlps"] if mlp[f"{kind}_effect"] is not None]
        effects = [mlp[f"{kind}_effect"] for mlp in mlps]
        errors = [mlp[f"{kind}_error"] or 0 for mlp in mlps]
        names = [mlp["id"] for mlp in mlps]
        draw_bars(axes, names, effects, _label(traced, kind), errors=errors, number_format="{:.2f}")
    return figure


def _by_position(traced: Traced, kind: str) -> Figure:
    """The nodes and the positions with the largest effects. The nodes are grouped by where theirs is."""
    nodes = traced["heads"] + traced["mlps"]
    effects = np.array([node[f"{kind}_by_position"] for node in nodes])
    sizes = np.abs(effects)
    columns = sorted(np.argsort(sizes.max(0), kind="stable")[-_MOST_POSITIONS:])
    largest = np.argsort(-sizes.max(1), kind="stable")[:_NODES_BY_POSITION]
    rows = sorted(largest, key=lambda row: (sizes[row].argmax(), row))

    def label(column: int) -> str:
        position = traced["positions"][column]
        text = visible(position if isinstance(position, str) else traced["tokens"][column])
        text = text.replace("| ", "|").strip() or "␣"
        return text if len(text) <= _LABEL_LETTERS else f"{text[: _LABEL_LETTERS - 1]}…"

    title = f"Patching one position in {traced['model']}"
    if len(columns) < len(traced["positions"]):
        title += f": the {len(columns)} of {len(traced['positions'])} that matter most"
    names = [nodes[row]["id"] for row in rows]
    return grid_map(
        effects[np.ix_(rows, columns)], names, list(map(label, columns)), _label(traced, kind), title
    )


def _circuit(traced: Traced, parts: Mapping[int, Sequence[int]], size: int | None) -> Figure:
    """Only a circuit that was run is drawn, so that the faithfulness in the title is its own."""
    if size is None:
        size = min(
            (count for count in parts if count), key=lambda count: abs(count - _DRAWN_EDGES), default=0
        )
    if size not in parts:
        raise ManyheadsError(
            f"no circuit of {size!r} edges was run; choose one of {', '.join(map(str, sorted(parts)))}, "
            "or trace again with keep_edges"
        )
    point = next(point for point in traced["circuit"]["curve"] if point["edges"] == size)
    measured = point["faithfulness"], point["error"]
    kept = traced["circuit"]["edges"]
    drawn = (
        f"A circuit of {size:,} edges" if size == kept else f"The strongest {size:,} of {kept:,} kept edges"
    )
    title = (
        f"{drawn} in {traced['model']}. With a faithfulness of {with_error(*measured, '{:.2f}')}, "
        f"{'it' if size == kept else 'this part alone'} {verdict(*measured)}."
    )
    return circuit_plot([traced["edges"][index] for index in parts[size]], title)


def _faithfulness(traced: Traced) -> Figure:
    circuit = traced["circuit"]
    points = [point for point in circuit["curve"] if point["edges"]]
    figure, [axes] = new_figure(f"Circuits in {traced['model']}: CMD {circuit['cmd']:.3f}")
    axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="Whole model")
    axes.errorbar(
        [point["edges"] for point in points],
        [point["faithfulness"] for point in points],
        [point["error"] or 0 for point in points],
        color=COLOURS[0],
        marker="o",
        markersize=3,
        linewidth=1.2,
        label=f"Mean and standard error, {len(circuit['measured_on'])} prompts",
    )
    if circuit["edges"]:
        axes.plot(
            circuit["edges"],
            circuit["faithfulness"],
            "D",
            color=COLOURS[1],
            markersize=5,
            zorder=3,
            label="The kept circuit",
        )
    axes.set(xscale="log", xlabel="Edges", ylabel="Faithfulness")
    axes.grid(alpha=0.25)
    add_legend(figure, axes.get_legend_handles_labels()[0])
    return figure
