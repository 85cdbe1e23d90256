"""What the tests read from an open page."""

import re


def cell(head):
    return f'.cell[data-head="{head}"]'


def tab_button(view):
    return f"#tabs [data-view={view}]"


def selected(tab):
    """The head that the panel shows, on which the map must agree."""
    head = tab.text("#panel h2")
    assert tab.each(".cell[aria-pressed=true]", "node.dataset.head") == [head]
    return head


def lit(tab):
    return tab.each(".cell:not(.dimmed)", "node.dataset.head")


def lightness(tab, selector):
    (colour,) = tab.each(selector, "getComputedStyle(node).backgroundColor")
    return sum(map(int, re.findall(r"\d+", colour)[:3]))


def table_rows(tab):
    return tab.each("#head-table tbody tr", "node.dataset.head")
