"""Training curves: one panel a measure, one colour a shape, one line a seed."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

_TITLES = {
    "loss": "Held-out loss (nats a token)",
    "accuracy": "Held-out accuracy",
    "induction": "Best induction score",
    "in_context": "In-context score (late loss minus early loss)",
}
_SHARES = ("accuracy", "induction")
_JUMP_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1}


def shape_name(heads: int, kv_heads: int) -> str:
    name = "1 head" if heads == 1 else f"{heads} heads"
    return name if kv_heads == heads else f"{name}, {kv_heads} KV"


def training_plot(title: str, runs: Sequence[Mapping[str, Any]], measures: Sequence[str]) -> bytes:
    """A PNG. Each run has `heads`, `kv_heads`, `jump` and `history`."""
    figure = Figure(figsize=(4.2 * len(measures), 4.2), dpi=120, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    shapes = list(dict.fromkeys((run["heads"], run["kv_heads"]) for run in runs))
    palette = colormaps["tab10" if len(shapes) <= 10 else "tab20"]
    colours = {shape: palette(index % palette.N) for index, shape in enumerate(shapes)}

    for measure, axes in zip(measures, figure.subplots(1, len(measures), squeeze=False)[0], strict=True):
        for run in runs:
            colour = colours[run["heads"], run["kv_heads"]]
            steps, values = ([row[key] for row in run["history"]] for key in ("step", measure))
            axes.plot(steps, values, color=colour, linewidth=1.6, alpha=0.85)
            if run["jump"] is not None:
                axes.axvline(run["jump"], color=colour, **_JUMP_STYLE)
        axes.set_title(_TITLES[measure], fontsize=11)
        axes.set_xlabel("Step")
        axes.margins(x=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if measure in _SHARES:
            axes.set_ylim(-0.02, 1.02)
        elif measure == "loss":
            # The untrained model's loss would squash the differences between the runs.
            trained = [row["loss"] for run in runs for row in run["history"][1:]]
            axes.set_ylim(0.95 * min(trained), 1.05 * max(trained))

    legend = [Line2D([], [], color=colour, label=shape_name(*shape)) for shape, colour in colours.items()]
    jumps = sorted({run["jump"] for run in runs} - {None})
    if jumps:
        when = f"step {jumps[0]}" if len(jumps) == 1 else f"steps {jumps[0]} to {jumps[-1]}"
        legend.append(Line2D([], [], color="grey", label=f"The jump: {when}", **_JUMP_STYLE))
    figure.legend(handles=legend, loc="outside lower center", ncols=min(len(legend), 6), frameon=False)
    image = BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
