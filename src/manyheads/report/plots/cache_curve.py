"""Divergence against the size of the cache, for `window` and for the caches that a user would pick instead."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from manyheads.report.plots.figures import add_legend, draw_lines, new_figure


def cache_curve_plot(points: Sequence[Mapping[str, Any]], context: int) -> Figure:
    """Each point has the `name` of its line, its share of the `cache`, its `divergence`, and whether it is `chosen`."""
    points = sorted((point for point in points if point["divergence"] > 0), key=lambda point: point["cache"])
    lines: dict[str, tuple[list[float], list[float]]] = {}
    for point in points:
        shares, divergences = lines.setdefault(point["name"], ([], []))
        shares.append(point["cache"])
        divergences.append(point["divergence"])
    figure, [axes] = new_figure(f"On held-out text of {context:,} tokens")
    for point in points:
        if point.get("chosen"):
            ring: dict[str, Any] = {"s": 70, "facecolors": "none", "edgecolors": "black"}
            axes.scatter(point["cache"], point["divergence"], label="This model", **ring)
    draw_lines(axes, lines, "Share of the 16-bit cache", "Divergence (nats)")
    axes.set(yscale="log", xlim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    add_legend(figure, axes.get_legend_handles_labels()[0], columns=2)
    return figure
