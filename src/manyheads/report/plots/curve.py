"""Quality against the share of heads removed: one panel a measure."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

_TITLES = {
    "perplexity": "Perplexity",
    "copying": "Copying accuracy",
    "accuracy": "Accuracy",
    "agreement": "Agreement with the intact model",
    "divergence": "Divergence (nats)",
}


def curve_plot(model: str, method: str, points: Sequence[Mapping[str, Any]]) -> bytes:
    """A PNG. Each point has a `share`, and the qualities `masked` and `pruned`."""
    lines = {
        "pruned": {"label": "Pruned, with closed-form repair", "color": "#0072b2", "marker": "o"},
        "masked": {
            "label": f"Masked in {method} order, with no repair",
            "color": "#d55e00",
            "marker": "s",
            "ls": "--",
        },
    }
    measures = [name for name in _TITLES if points[0]["masked"][name] is not None][:2]
    figure = Figure(figsize=(max(6.5, 4.8 * len(measures)), 4.2), dpi=120, layout="constrained")
    figure.suptitle(f"{model} on held-out text", fontweight="bold", parse_math=False)
    for measure, axes in zip(measures, figure.subplots(1, len(measures), squeeze=False)[0], strict=True):
        for name, style in lines.items():
            if points[0][name] is not None:
                axes.plot(
                    [point["share"] for point in points], [point[name][measure] for point in points], **style
                )
        axes.set_title(_TITLES[measure], fontsize=11)
        axes.set_xlabel("Heads removed")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if measure == "perplexity" and axes.dataLim.ymax > 10 * axes.dataLim.ymin:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        elif measure not in ("perplexity", "divergence"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    image = BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
