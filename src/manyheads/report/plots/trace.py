"""The figures of a trace."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from manyheads.report.escaping import visible
from manyheads.report.plots.figures import COLOURS, draw_bars, grid_map, head_map, new_figure

Traced = Mapping[str, Any]

_NODES_BY_POSITION = 24
_MOST_POSITIONS = 40


def available_plots(traced: Traced) -> dict[str, Callable[[], Figure]]:
    """The figures that this trace has the numbers for, with the default one first."""
    kinds = [
        kind
        for kind in ("patch", "direct")
        if any(head[f"{kind}_effect"] is not None for head in traced["heads"])
    ]
    plots: dict[str, Callable[[], Figure]] = {
        f"{kind}_effect": partial(_by_head, traced, kind) for kind in kinds
    }
    if traced["mlps"]:
        plots["mlps"] = partial(_by_mlp, traced, kinds)
    if traced["positions"]:
        plots["positions"] = partial(_by_position, traced)
    if traced["circuit"]:
        plots["faithfulness"] = partial(_faithfulness, traced)
    return plots


def _label(traced: Traced, kind: str) -> str:
    return f"{kind.capitalize()} effect ({traced['metric']})"


def _by_head(traced: Traced, kind: str) -> Figure:
    values = {head["id"]: head[f"{kind}_effect"] for head in traced["heads"]}
    return head_map(values, _label(traced, kind), f"{kind.capitalize()} effects in {traced['model']}")


def _by_mlp(traced: Traced, kinds: list[str]) -> Figure:
    height = 1.4 + 0.24 * len(traced["mlps"])
    figure, panels = new_figure(f"The MLPs of {traced['model']}", len(kinds), height=max(height, 2.4))
    for axes, kind in zip(panels, kinds, strict=True):
        mlps = [mlp for mlp in traced["mlps"] if mlp[f"{kind}_effect"] is not None]
        effects = [mlp[f"{kind}_effect"] for mlp in mlps]
        errors = [mlp[f"{kind}_error"] or 0 for mlp in mlps]
        names = [mlp["id"] for mlp in mlps]
        draw_bars(axes, names, effects, _label(traced, kind), errors=errors, number_format="{:.2f}")
    return figure


def _by_position(traced: Traced) -> Figure:
    """The heads and MLPs with the largest effect at any one position, grouped by that position."""
    effects = {
        node["id"]: node["patch_by_position"][-_MOST_POSITIONS:] for node in traced["heads"] + traced["mlps"]
    }
    sizes = {name: [abs(effect) for effect in row] for name, row in effects.items()}
    largest = sorted(effects, key=lambda name: -max(sizes[name]))[:_NODES_BY_POSITION]
    names = sorted(
        (name for name in effects if name in largest), key=lambda name: sizes[name].index(max(sizes[name]))
    )
    tokens = [visible(token).strip() or "␣" for token in traced["tokens"][-_MOST_POSITIONS:]]
    title = f"Patching one position in {traced['model']}"
    return grid_map([effects[name] for name in names], names, tokens, _label(traced, "patch"), title)


def _faithfulness(traced: Traced) -> Figure:
    circuit = traced["circuit"]
    points = [point for point in circuit["curve"] if point["edges"]]
    figure, [axes] = new_figure(f"Circuits in {traced['model']}")
    axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="Whole model")
    axes.errorbar(
        [point["edges"] for point in points],
        [point["faithfulness"] for point in points],
        [point["error"] or 0 for point in points],
        color=COLOURS[0],
        marker="o",
        markersize=4,
        label=f"Mean and standard error, {len(circuit['measured_on'])} prompts",
    )
    if circuit["edges"]:
        axes.plot(
            circuit["edges"],
            circuit["faithfulness"],
            "D",
            color=COLOURS[1],
            zorder=3,
            label="The kept circuit",
        )
    axes.set(xscale="log", xlabel="Edges", ylabel="Faithfulness")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize=8)
    return figure
