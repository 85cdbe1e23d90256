"""Circuits, importance and language, for models of every shape."""

import pytest
from report.page.made_up import PRUNED, even, made_up, with_measured
from report.page.reading import selected, tab_button, table_rows
from selenium.webdriver import Keys

INSPECTION = made_up(even(3, 4))


def test_a_hand_built_induction_circuit_is_drawn_and_leads_to_its_heads(visit, known):
    tab = visit(known)
    assert "Fed by L0H0" in tab.text('.earned[data-role="induction"]')
    tab.click(tab_button("circuits"))
    assert tab.text("#induction-circuits tbody tr").startswith("L0H0 → L1H0")
    assert len(tab.texts(".link.circuit")) == 1
    tab.click(".segmented button", "Values")
    assert tab.texts(".link.circuit") == []
    for _ in ("select", "open"):
        tab.click('.node[data-head="L0H0"]')
    assert "Feeds L1H0" in tab.text('.earned[data-role="previous_token"]')


def test_the_graph_follows_the_selected_head_and_the_keyboard_walks_it(visit):
    head = INSPECTION.heads[-1]
    source = str(INSPECTION.measured.wiring.heads[head].composes_with["k"][0].head)
    tab = visit(INSPECTION, f"#{head}&view=circuits")
    assert tab.each(".node.selected", "node.dataset.head") == [str(head)]
    assert source in tab.each(".node.linked", "node.dataset.head")
    tab.press(Keys.ENTER, on=f'#selected-links td a[data-head="{source}"]')
    assert tab.text("#selected-links h2") == source
    tab.back()

    tab.press(Keys.TAB, on=".toolbar input")
    assert tab.js("document.activeElement.dataset.head") == "L2H3"
    tab.press(Keys.UP + Keys.LEFT)
    assert tab.text("#selected-links h2") == tab.js("document.activeElement.dataset.head") == "L1H2"
    tab.press(Keys.ENTER)
    assert selected(tab) == "L1H2"


def test_a_heads_panel_has_its_circuits_and_links_to_its_partners(visit):
    wiring = INSPECTION.measured.wiring
    head = INSPECTION.heads[-1]
    tab = visit(INSPECTION, f"#{head}")
    assert len(tab.texts(".spectrum rect")) == 2 * 64
    assert tab.texts(".pairs li:first-child") == ["salt → pepper", "one → two", "up → down"]
    cosines = wiring.likeness["L2"].output[-1][:-1]
    assert tab.texts(".nearest")[-1] == f"Most like L2H{cosines.index(max(cosines))}, at {max(cosines):.2f}."
    partner = wiring.heads[head].composes_with["k"][0]
    assert f"{partner.score:.3f}" in tab.text(".partners > div:nth-child(2)")
    tab.click(".partners > div:nth-child(2) a")
    assert selected(tab) == str(partner.head)


def test_the_plot_places_heads_by_writing_and_importance_and_gives_a_verdict(visit):
    tab = visit(INSPECTION, "#view=importance")
    assert "does not hold" in tab.text(".claim")
    tab.click(".segmented button", "OV norm")
    assert "matter little holds" in tab.text(".claim")
    centre = "[node.parentNode.dataset.head, [node.cx.baseVal.value, node.cy.baseVal.value]]"
    centres = dict(tab.each(".point circle", centre))
    measured = INSPECTION.measured
    rightwards = sorted(INSPECTION.heads, key=lambda head: centres[str(head)][0])
    upwards = sorted(INSPECTION.heads, key=lambda head: -centres[str(head)][1])
    assert rightwards == sorted(INSPECTION.heads, key=measured.statistics["ov_norm"].get)
    assert upwards == sorted(INSPECTION.heads, key=measured.importance.get)
    tab.click(".thirds > :nth-child(2) button")
    assert table_rows(tab) == [str(head) for head in upwards]


def test_language_scores_stand_beside_their_baselines(visit):
    tab = visit(INSPECTION, "#view=language")
    assert {"L0H0", "93.9%", "51.7% at +1", "1,800"} <= set(tab.texts("#syntax td"))
    assert tab.texts("#coreference td") == ["L2H3", "", "86.0%", "50.0%", "400"]


def test_parts_that_were_not_measured_are_absent_with_the_reason(visit):
    bare = {"importance": {}, "wiring": None, "syntax": {}, "coreference": None}
    tab = visit(with_measured(INSPECTION, **bare, notes=["It has no task head."]))
    assert tab.texts("#tabs button") == ["Heads", "Table", "Cache"]
    assert tab.each("#colour", "node.value") == ["entropy"]
    assert "It has no task head." in tab.text("#footer")
    assert "Importance" not in tab.text("#panel header")
    tab.click(tab_button("table"))
    assert table_rows(tab) == [str(head) for head in INSPECTION.heads]


@pytest.mark.parametrize(
    ("inspection", "width"),
    [
        pytest.param(lambda: made_up(even(1, 1), tokens=1), 1024, id="one head and one token"),
        pytest.param(lambda: made_up(PRUNED), 1024, id="pruned"),
        pytest.param(lambda: made_up(even(3, 32, 8)), 360, id="wide, on a phone"),
        pytest.param(
            lambda: with_measured(INSPECTION, importance=dict.fromkeys(INSPECTION.heads, 0.0)),
            768,
            id="nothing matters",
        ),
    ],
)
def test_every_view_fits_the_window_and_shows_only_numbers(visit, inspection, width):
    tab = visit(inspection(), width=width)
    for view in tab.each("#tabs button", "node.dataset.view"):
        tab.press(Keys.ENTER, on=tab_button(view))
        assert tab.js("document.documentElement.scrollWidth") <= width, view
        (drawn,) = tab.each(f"#view-{view}", "node.innerHTML")
        assert not any(word in drawn for word in ("NaN", "undefined", "null", "Infinity", "[object")), view
