"""Quality against the share of heads removed: one panel a measure."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from manyheads.report.plots.figures import add_legend, draw_lines, new_figure

_LABELS = {
    "perplexity": "Perplexity",
    "copying": "Copying accuracy",
    "accuracy": "Accuracy",
    "agreement": "Agreement with intact",
    "divergence": "Divergence (nats)",
}


def curve_plot(model: str, method: str, points: Sequence[Mapping[str, Any]]) -> Figure:
    """Each point has a `share`, and the qualities `masked` and `pruned`."""
    names = {
        "pruned": "Pruned, with closed-form repair",
        "masked": f"Masked in {method} order, with no repair",
    }
    shares = [point["share"] for point in points]
    measures = [name for name in _LABELS if points[0]["masked"][name] is not None][:2]
    figure, panels = new_figure(f"{model} on held-out text", len(measures), height=1.8)
    for measure, axes in zip(measures, panels, strict=True):
        lines = {
            name: (shares, [point[key][measure] for point in points])
            for key, name in names.items()
            if points[0][key] is not None
        }
        draw_lines(axes, lines, "Heads removed", _LABELS[measure])
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if measure == "perplexity" and axes.dataLim.ymax > 10 * axes.dataLim.ymin:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        elif measure not in ("perplexity", "divergence"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, panels[0].lines)
    return figure
