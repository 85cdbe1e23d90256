"""Models side by side, as bars."""

import math
from collections.abc import Mapping
from pathlib import PurePath

from matplotlib.figure import Figure

from manyheads.report.plots.figures import draw_bars, new_figure
from manyheads.report.profiles import Profiles


def comparison_plot(profiles: Profiles, titles: Mapping[str, str]) -> Figure:
    """A panel for each key of `titles`. An ability's bars show its sampling error."""
    names = [PurePath(profile["model"]).name for profile in profiles]
    figure, panels = new_figure("Models side by side", len(titles), height=0.3 + 0.26 * len(names))
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        values = [math.nan if profile[key] is None else profile[key] for profile in profiles]
        errors = [(profile["errors"] or {}).get(key) or 0 for profile in profiles]
        number_format = "{:,.0f}" if any(value >= 100 for value in values) else "{:.3g}"
        draw_bars(
            axes, names, values, title, errors=errors if any(errors) else None, number_format=number_format
        )
        axes.set_xlim(left=0)
        axes.set_xticks([])  # Each bar has its value beside it.
    return figure
