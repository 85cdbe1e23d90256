"""The table of all heads and scores."""

from report.page.made_up import even, made_up, with_measured
from report.page.reading import selected, table_rows
from selenium.webdriver import Keys

INSPECTION = made_up(even(3, 4))


def test_it_sorts_all_heads_by_every_score(visit):
    measured = INSPECTION.measured
    scores = {"importance": measured.importance, **measured.statistics}
    for role, found in measured.findings.items():
        scores[role] = {head: evidence.score for head, evidence in found.items()}
    tab = visit(INSPECTION, "#view=table&order=descending")
    assert set(tab.each("[data-column]", "node.dataset.column")) == {"head", *scores}
    for name, by_head in scores.items():
        tab.set("#sort", name)
        highest_first = sorted(by_head, key=by_head.get, reverse=name not in ("idle", "local"))
        assert table_rows(tab) == [str(head) for head in highest_first], name


def test_a_header_reverses_the_order_and_heads_without_the_score_stay_last(visit):
    first, second, third, *others = INSPECTION.heads
    inspection = with_measured(INSPECTION, statistics={"entropy": {first: 1.0, second: -2.0, third: 3.5}})
    tab = visit(inspection, "#view=table")
    tab.press(Keys.ENTER, on="[data-column=entropy] button")
    assert table_rows(tab) == [str(head) for head in [third, first, second, *others]]
    assert tab.texts("#head-table tbody td:nth-child(4)")[:4] == [
        "3.50",
        "1.00",
        "\N{MINUS SIGN}2.00",
        "\N{EN DASH}",
    ]
    tab.press(Keys.ENTER)
    assert table_rows(tab) == [str(head) for head in [second, first, third, *others]]
    assert tab.each("[aria-sort=ascending]", "node.dataset.column") == ["entropy"]

    tab.press(Keys.ENTER, on='#head-table a[data-head="L2H3"]')
    assert selected(tab) == "L2H3"
    tab.back()
    assert table_rows(tab)[0] == str(second)
    tab.wait("document.activeElement.textContent === 'L2H3'")


def test_on_a_phone_it_filters_and_brings_the_sorted_column_into_sight(visit, known):
    tab = visit(known, "#view=table", width=390)
    tab.set("#sort", "sink")
    column = tab.box("[data-column=sink]")
    assert tab.box("[data-column=head]")["right"] - 1 <= column["left"] < column["right"] <= 390
    tab.set("#role", "induction")
    assert table_rows(tab) == ["L1H0"]
    tab.click("#table-status button")
    assert len(table_rows(tab)) == 8
