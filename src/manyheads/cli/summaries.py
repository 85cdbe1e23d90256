"""Print a result's summary."""

from manyheads.cli.printing import print_table, print_text
from manyheads.report.summaries.blocks import Summary, Table


def print_summary(title: str, summary: Summary) -> None:
    print_text(title, bold=True)
    for block in summary:
        print_text("")
        if isinstance(block, Table):
            print_table(block.header, block.rows, left=block.left)
        else:
            print_text(block)
