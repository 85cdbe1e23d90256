"""A circuit as a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch

from manyheads.report.circuit_layout import NARROW, NODE_HEIGHT, NODE_WIDTH, lay_out
from manyheads.report.plots.figures import COLOURS, SMALL, WIDTH, add_legend, new_figure

_DASHES = {"q": (5, 1.5), "k": (1, 1.5)}  # in points, on and off


def circuit_plot(edges: Sequence[Mapping[str, Any]], title: str) -> Figure:
    """Each edge has `from`, `to`, `input` and `score`, and the strongest comes first."""
    layout = lay_out(edges, NARROW)
    figure, [axes] = new_figure(title, height=WIDTH * layout.height / layout.width + 0.3)
    axes.set(xlim=(0, layout.width), ylim=(layout.height, 0), aspect="equal")
    axes.set_axis_off()
    for edge, route in reversed(list(zip(edges, layout.routes, strict=True))):
        share = abs(edge["score"] / (edges[0]["score"] or 1))
        width = 0.4 + 2.2 * share**0.5
        axes.plot(
            *zip(*route, strict=True),
            color=COLOURS[edge["score"] < 0],
            linewidth=width,
            linestyle=_line_style(edge["input"], width),
            solid_capstyle="butt",
            alpha=0.8,
        )
    for name, (x, y) in layout.nodes.items():
        is_head = name.startswith("L")
        box = FancyBboxPatch(
            (x - NODE_WIDTH / 2, y - NODE_HEIGHT / 2),
            NODE_WIDTH,
            NODE_HEIGHT,
            f"round,pad=0,rounding_size={NODE_HEIGHT / 2 if is_head else 2}",
            facecolor="white" if is_head else "#eceef2",
            edgecolor="#555555",
            linewidth=0.6,
            zorder=3,
        )
        axes.add_patch(box)
        axes.text(x, y, name, ha="center", va="center_baseline", fontsize=SMALL, color="black", zorder=4)
    key = [
        Line2D([], [], color=COLOURS[0], label="Helps"),
        Line2D([], [], color=COLOURS[1], label="Hinders"),
        Line2D([], [], color="grey", linewidth=1, linestyle=_line_style("q", 1), label="Into a query"),
        Line2D([], [], color="grey", linewidth=1, linestyle=_line_style("k", 1), label="Into a key"),
        Line2D([], [], color="grey", linewidth=1, label="Other inputs"),
    ]
    add_legend(figure, key, columns=3)
    return figure


def _line_style(input_name: str | None, width: float) -> Any:
    """matplotlib scales dashes by the line's width, which would make a thin dashed line look dotted."""
    return (0, [length / width for length in _DASHES[input_name]]) if input_name in _DASHES else "-"
