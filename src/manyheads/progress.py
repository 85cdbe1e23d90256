"""Progress on standard error: a bar with an estimate on a terminal or in a notebook, nothing in a pipe."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from manyheads.launch import is_main_process

Item = TypeVar("Item")

# Only the outermost loop draws, so that helpers can report progress without knowing who calls them.
_drawing = False


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` while a bar shows how many are done and how long the rest will take."""
    global _drawing
    console = Console(stderr=True)
    # Without ipywidgets, rich would leave a warning in the notebook for each bar.
    can_draw = find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
    if _drawing or not is_main_process() or not can_draw:
        yield from items
        return
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    _drawing = True
    try:
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=3600
        ) as bar:
            yield from bar.track(items, total=total, description=description)
    finally:
        _drawing = False
