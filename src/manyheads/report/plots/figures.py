"""The figures that results are drawn as: maps, lines and bars, all in one style.

None of them uses pyplot, so drawing changes no global state and needs no display.
"""

from collections.abc import Collection, Mapping, Sequence
from io import BytesIO
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from manyheads.heads import parse_head

# Okabe and Ito's palette, which colour-blind readers can tell apart. The markers serve in greyscale.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^DvPX"
_MISSING = "#a6a6a6"
_STACKS = {
    "": "",
    "enc": "Encoder",
    "dec": "Decoder",
    "cross": "Cross-attention",
    "vision": "Vision",
    "text": "Text",
}
_LOG_RANGE = 1e4  # of a logarithmic colour scale, so that one dead head does not flatten the rest
_MOST_TICKS = 16
_LETTERS_PER_INCH = 11  # of a title. matplotlib's own wrapping would read it as LaTeX


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only after pyplot has been imported."""
        return png_of(self)


def new_figure(
    title: str, panels: int = 1, width: float = 4.8, height: float = 3.6
) -> tuple[Figure, list[Axes]]:
    """A row of panels, each `width` inches wide. Like every label here, the title is never read as LaTeX."""
    figure = _NotebookFigure(figsize=(width * panels, height), dpi=120, layout="constrained")
    figure.suptitle(fill(title, int(_LETTERS_PER_INCH * width * panels)), fontsize=11, parse_math=False)
    row = list(figure.subplots(1, panels, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def png_of(figure: Figure) -> bytes:
    image = BytesIO()
    # By this name a later run knows the file as one that it may replace.
    figure.savefig(image, format="png", metadata={"Software": "manyheads"})
    return image.getvalue()


def head_map(
    values: Mapping[str, float | None],
    label: str,
    title: str,
    *,
    marked: Collection[str] = (),
    marked_label: str = "",
    log: bool = False,
) -> Figure:
    """One value a head, by id, with layers down and heads across. Heads without a value are grey."""
    heads = {name: parse_head(name) for name in values}
    stacks = list(dict.fromkeys(head.stack for head in heads.values()))
    layers = max(head.layer for head in heads.values()) + 1
    width = max(head.head for head in heads.values()) + 1
    grids = np.full((len(stacks), layers, width), np.nan)
    for name, head in heads.items():
        grids[stacks.index(head.stack), head.layer, head.head] = values[name]

    panel_width = np.clip(0.26 * width, 2.0, 6.0) + 0.6 + 1.1 / len(stacks)
    figure, panels = new_figure(title, len(stacks), panel_width, np.clip(0.26 * layers, 1.8, 6.0) + 1.2)
    colours = _colour_scale(grids, log)
    for stack, grid, axes in zip(stacks, grids, panels, strict=True):
        image = axes.imshow(grid, aspect="auto", **colours)
        axes.set(xlabel="Head", ylabel="Layer")
        axes.set_title(_STACKS[stack], fontsize=10)
        axes.spines[:].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(
                MaxNLocator(_MOST_TICKS, steps=[1, 2, 4, 5, 10], integer=True, min_n_ticks=1)
            )
        chosen = [heads[name] for name in marked if heads[name].stack == stack]
        columns = [head.head for head in chosen]
        dots = axes.scatter(columns, [head.layer for head in chosen], s=22, c="white", edgecolors="black")
    figure.colorbar(image, ax=panels, label=label)
    if marked:
        figure.legend([dots], [marked_label], loc="outside lower center", frameon=False)
    return figure


def grid_map(
    values: ArrayLike, rows: Sequence[str], columns: Sequence[str], label: str, title: str
) -> Figure:
    """A matrix whose rows and columns have names, such as heads and tokens."""
    grid = np.asarray(values, dtype=float)
    figure, [axes] = new_figure(
        title, 1, max(4.8, 0.25 * len(columns) + 2.2), max(3.0, 0.22 * len(rows) + 1.8)
    )
    image = axes.imshow(grid, aspect="auto", **_colour_scale(grid, log=False))
    axes.set_xticks(range(len(columns)), columns, rotation=90, parse_math=False)
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.spines[:].set_visible(False)
    figure.colorbar(image, ax=axes, label=label)
    return figure


def draw_lines(
    axes: Axes, lines: Mapping[str, tuple[Sequence[float], Sequence[float]]], x_label: str, y_label: str
) -> None:
    """Each line is its x and y values, under its name. Several lines get a legend."""
    for index, (name, (x, y)) in enumerate(lines.items()):
        style = index % len(COLOURS)
        axes.plot(x, y, label=name, color=COLOURS[style], marker=_MARKERS[style], markersize=4)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    if len(lines) > 1:
        for text in axes.legend(frameon=False, fontsize=9).get_texts():
            text.set_parse_math(False)


def draw_bars(
    axes: Axes,
    names: Sequence[str],
    values: Sequence[float],
    label: str,
    *,
    errors: Sequence[float] | None = None,
    number_format: str = "{:.3g}",
) -> None:
    """Horizontal bars from the top down, each with its value written beside it."""
    colours = [COLOURS[1] if value < 0 else COLOURS[0] for value in values]
    bars = axes.barh(range(len(names)), values, xerr=errors, color=colours, height=0.7)
    axes.bar_label(bars, fmt=number_format, padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(label)
    axes.margins(x=0.2)


def _colour_scale(values: NDArray[np.float64], log: bool) -> dict[str, Any]:
    """Signed values are centred on zero, in red and blue."""
    known = values[np.isfinite(values)]
    highest = known.max(initial=0)
    palette = "viridis"
    if log and highest > 0:
        norm: Normalize = LogNorm(max(known.min(), highest / _LOG_RANGE), highest, clip=True)
    elif known.min(initial=0) < 0:
        norm = CenteredNorm(0, np.abs(known).max())
        palette = "RdBu"
    else:
        norm = Normalize(0, highest or 1)
    return {"cmap": colormaps[palette].with_extremes(bad=_MISSING), "norm": norm}
