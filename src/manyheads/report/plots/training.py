"""Training curves: one panel a metric, one colour a shape, one line a seed."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from manyheads.report.plots.figures import COLOURS, add_legend, new_figure

_LABELS = {
    "loss": "Held-out loss (nats)",
    "accuracy": "Held-out accuracy",
    "induction": "Best induction score",
    "in_context": "Late less early loss",
}
_SHARES = ("accuracy", "induction")
_JUMP_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1}


def shape_name(heads: int, kv_heads: int) -> str:
    name = "1 head" if heads == 1 else f"{heads} heads"
    return name if kv_heads == heads else f"{name}, {kv_heads} KV"


def training_plot(title: str, runs: Sequence[Mapping[str, Any]], metrics: Sequence[str]) -> Figure:
    """Each run has `heads`, `kv_heads`, `jump` and `history`."""
    figure, panels = new_figure(title, len(metrics), height=1.8)
    shapes = list(dict.fromkeys((run["heads"], run["kv_heads"]) for run in runs))
    palette = COLOURS if len(shapes) <= len(COLOURS) else list(map(colormaps["tab20"], range(20)))
    colours = {shape: palette[index % len(palette)] for index, shape in enumerate(shapes)}

    for metric, axes in zip(metrics, panels, strict=True):
        for run in runs:
            colour = colours[run["heads"], run["kv_heads"]]
            steps = [row["step"] for row in run["history"]]
            values = [row[metric] for row in run["history"]]
            axes.plot(steps, values, color=colour, linewidth=1.2, alpha=0.85)
            if run["jump"] is not None:
                axes.axvline(run["jump"], color=colour, **_JUMP_STYLE)
        axes.set(xlabel="Step", ylabel=_LABELS[metric])
        axes.margins(x=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.25)
        if metric in _SHARES:
            axes.set_ylim(-0.02, 1.02)
        elif metric == "loss":
            # The untrained model's loss would squash the differences between the runs.
            trained = [row["loss"] for run in runs for row in run["history"][1:]]
            axes.set_ylim(0.95 * min(trained), 1.05 * max(trained))

    legend = [Line2D([], [], color=colour, label=shape_name(*shape)) for shape, colour in colours.items()]
    jumps = sorted({run["jump"] for run in runs} - {None})
    if jumps:
        when = f"step {jumps[0]}" if len(jumps) == 1 else f"steps {jumps[0]} to {jumps[-1]}"
        legend.append(Line2D([], [], color="grey", label=f"The jump: {when}", **_JUMP_STYLE))
    add_legend(figure, legend, columns=2)
    return figure
