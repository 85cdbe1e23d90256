"""The figures that results are drawn as: maps, lines and bars, all in one style.

Each is as wide as one column of a paper, with its panels one below the other, and its lettering is sized for that.
None of them uses pyplot, so drawing changes no global state and needs no display.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from io import BytesIO
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from manyheads.heads import parse_head

WIDTH = 3.3  # inches
LARGE, MEDIUM, SMALL = 9, 8, 7  # points, for titles, labels and ticks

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
_MOST_TICKS = 12
# To a line, in each size. matplotlib's own wrapping would read a text as LaTeX.
_TITLE_LETTERS, _LABEL_LETTERS, _NAME_LETTERS = 44, 34, 24


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only after pyplot has been imported."""
        return png_of(self)


def new_figure(title: str, panels: int = 1, *, height: float = 2.2) -> tuple[Figure, list[Axes]]:
    """A column of panels, each `height` inches high. Like every label here, the title is never read as LaTeX."""
    title = fill(title, _TITLE_LETTERS, break_on_hyphens=False)
    size = WIDTH, height * panels + 0.17 * len(title.splitlines()) + 0.1
    figure = _NotebookFigure(figsize=size, dpi=200, layout="constrained")
    figure.suptitle(title, fontsize=LARGE, parse_math=False)
    column = list(figure.subplots(panels, squeeze=False)[:, 0])
    for axes in column:
        axes.spines[["top", "right"]].set_visible(False)
        _size_lettering(axes)
    return figure, column


def add_legend(figure: Figure, handles: Sequence[Artist], columns: int = 1) -> None:
    """Below the panels, where it hides nothing."""
    figure.set_figheight(figure.get_figheight() + 0.15 * math.ceil(len(handles) / columns))
    legend = figure.legend(
        handles=handles, loc="outside lower center", ncols=columns, frameon=False, fontsize=SMALL
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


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

    figure, panels = new_figure(title, len(stacks), height=min(max(0.12 * layers, 1.0), 3.2) + 0.7)
    colours = _colour_scale(grids, log)
    for stack, grid, axes in zip(stacks, grids, panels, strict=True):
        image = axes.imshow(grid, aspect="auto", **colours)
        axes.set(xlabel="Head", ylabel="Layer")
        axes.set_title(_STACKS[stack], fontsize=MEDIUM)
        axes.spines[:].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(
                MaxNLocator(_MOST_TICKS, steps=[1, 2, 4, 5, 10], integer=True, min_n_ticks=1)
            )
        chosen = [heads[name] for name in marked if heads[name].stack == stack]
        columns = [head.head for head in chosen]
        rows = [head.layer for head in chosen]
        size = min(14, 400 / max(width, layers))
        dots = axes.scatter(
            columns, rows, size, "white", edgecolors="black", linewidths=0.5, label=marked_label
        )
    _add_colour_bar(figure, image, label)
    if marked:
        add_legend(figure, [dots])
    return figure


def grid_map(
    values: ArrayLike, rows: Sequence[str], columns: Sequence[str], label: str, title: str
) -> Figure:
    """A matrix whose rows and columns have names, such as heads and tokens."""
    grid = np.asarray(values, dtype=float)
    turned = len(columns) * max(map(len, columns)) > 30
    figure, [axes] = new_figure(title, height=max(1.0, 0.125 * len(rows)) + (1.1 if turned else 0.5))
    image = axes.imshow(grid, aspect="auto", **_colour_scale(grid, log=False))
    axes.set_xticks(range(len(columns)), columns, rotation=90 if turned else 0, parse_math=False)
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.spines[:].set_visible(False)
    _add_colour_bar(figure, image, label)
    return figure


def draw_lines(
    axes: Axes, lines: Mapping[str, tuple[Sequence[float], Sequence[float]]], x_label: str, y_label: str
) -> None:
    """Each line is its x and y values, under its name, which labels it for a legend."""
    for index, (name, (x, y)) in enumerate(lines.items()):
        style = index % len(COLOURS)
        axes.plot(x, y, label=name, color=COLOURS[style], marker=_MARKERS[style], markersize=3, linewidth=1.2)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)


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
    bars = axes.barh(
        range(len(names)), values, xerr=errors, color=colours, height=0.7, error_kw={"linewidth": 0.8}
    )
    axes.bar_label(bars, fmt=number_format, padding=2, fontsize=SMALL)
    wrapped = [fill(name, _NAME_LETTERS, max_lines=2, placeholder="…") for name in names]
    axes.set_yticks(range(len(names)), wrapped, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(fill(label, _LABEL_LETTERS), parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.margins(x=0.3, y=0.02)


def _size_lettering(axes: Axes) -> None:
    axes.tick_params(which="both", labelsize=SMALL, length=2, pad=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(MEDIUM)
        axis.get_offset_text().set_fontsize(SMALL)


def _add_colour_bar(figure: Figure, image: AxesImage, label: str) -> None:
    bar = figure.colorbar(image, ax=figure.axes, aspect=9 * figure.get_figheight(), pad=0.03)
    # The label runs along the bar, so a low figure takes fewer letters to a line.
    bar.set_label(fill(label, int(14 * (figure.get_figheight() - 0.6))), parse_math=False)
    _size_lettering(bar.ax)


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
