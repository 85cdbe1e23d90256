"""What an edit reports beside its figures, drawn from its JSON, which the record holds too."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

KEPT_HEADER = ["Recent tokens, kept exactly", "Earlier tokens", "Heads"]
CURVE_TITLE = "Divergence against the size of the cache"


def kept_rows(edit: Mapping[str, Any]) -> list[list[str]]:
    """After `window`: how many heads keep what, with those that keep most first."""
    windows, bits = edit.get("windows") or {}, edit.get("bits") or {}
    counts = Counter((window, tuple(bits.get(head) or ())) for head, window in windows.items())
    whole = counts.pop((None, ()), 0)
    rows = [["All", "", f"{whole:,}"]] if whole else []
    for window, widths in sorted(counts, key=lambda kept: (sum(kept[1]), kept), reverse=True):
        earlier = "{}-bit keys, {}-bit values".format(*widths) if widths else "Dropped"
        rows.append([f"{window:,}", earlier, f"{counts[window, widths]:,}"])
    return rows


def curve_image(edit: Mapping[str, Any]) -> bytes | None:
    """The edit's `curve` as a PNG, if it has one."""
    if not edit.get("curve"):
        return None
    # matplotlib is slow to import.
    from manyheads.report.plots.cache_curve import cache_curve_plot
    from manyheads.report.plots.figures import png_of

    return png_of(cache_curve_plot(edit["curve"], edit["after"].get("context") or edit["context"]))
