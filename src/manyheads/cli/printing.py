"""What a command prints: one JSON object for programs, or short tables for people."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from manyheads.report.escaping import visible


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))


def print_text(text: str, *, bold: bool = False) -> None:
    Console().print(_literal(text), style="bold" if bold else "", soft_wrap=True)


def print_to_stderr(text: str) -> None:
    if sys.stderr is not None:
        print(_literal(text).plain, file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1) -> None:
    """Print a table whose first `left` columns are words and whose others are numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(_literal(name), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_literal, row))
    Console().print(table)


def _literal(text: str) -> Text:
    """In a user's or a model's words, brackets are not markup and escape codes do not act on the terminal."""
    return Text("\n".join(map(visible, text.split("\n"))))
