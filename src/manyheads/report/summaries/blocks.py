"""What a summary is made of: tables and paragraphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from manyheads.report.tables import html_table


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1  # this many columns are words, and the others are numbers


Summary = list[Table | str]


def summary_html(summary: Summary) -> str:
    return "".join(
        html_table(block.header, block.rows) if isinstance(block, Table) else f"<p>{escape(block)}</p>"
        for block in summary
    )
