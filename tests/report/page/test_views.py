"""Circuits, importance and language, for models of every shape."""

import pytest
from playwright.sync_api import expect
from report.page.made_up import PRUNED, even, made_up, with_measured

INSPECTION = made_up(even(3, 4))


def test_a_hand_built_induction_circuit_is_drawn_and_leads_to_its_heads(visit, known):
    tab = visit(known)
    expect(tab.locator('.earned[data-role="induction"]')).to_contain_text("Fed by L0H0")
    tab.get_by_role("button", name="Circuits").click()
    expect(tab.locator("#induction-circuits tbody tr")).to_contain_text(["L0H0 → L1H0"])
    expect(tab.locator(".link.circuit")).to_have_count(1)
    tab.get_by_role("button", name="Values").click()
    expect(tab.locator(".link.circuit")).to_have_count(0)
    tab.click('.node[data-head="L0H0"]')
    expect(tab.locator('.earned[data-role="previous_token"]')).to_contain_text("Feeds L1H0")


def test_a_heads_panel_has_its_circuits_and_links_to_its_partners(visit):
    wiring, head = INSPECTION.measured.wiring, INSPECTION.heads[-1]
    tab = visit(INSPECTION, f"#{head}")
    expect(tab.locator(".spectrum rect")).to_have_count(2 * 64)
    expect(tab.locator(".pairs")).to_contain_text(["salt → pepper", "one → two"])
    cosines = wiring.likeness["L2"].output[-1][:-1]
    nearest = f"Most like L2H{cosines.index(max(cosines))}, at {max(cosines):.2f}."
    expect(tab.locator(".nearest").last).to_have_text(nearest)
    partner = wiring.heads[head].composes_with["k"][0]
    row = tab.locator(".partners > div", has_text="Keys")
    expect(row).to_contain_text(f"{partner.score:.3f}")
    row.get_by_role("link").first.click()
    expect(tab.locator("#panel h2")).to_have_text(str(partner.head))


def test_the_plot_places_heads_by_writing_and_importance_and_gives_a_verdict(visit):
    tab = visit(INSPECTION, "#view=importance")
    expect(tab.locator(".claim")).to_contain_text("does not hold")
    tab.get_by_role("button", name="OV norm").click()
    expect(tab.locator(".claim")).to_contain_text("can go” holds")
    places = tab.locator(".point").evaluate_all(
        "points => Object.fromEntries(points.map(point => [point.dataset.head, point.getBoundingClientRect()]))"
    )
    measured = INSPECTION.measured
    rightwards = sorted(INSPECTION.heads, key=lambda head: places[str(head)]["x"])
    upwards = sorted(INSPECTION.heads, key=lambda head: -places[str(head)]["y"])
    assert rightwards == sorted(INSPECTION.heads, key=measured.statistics["ov_norm"].get)
    assert upwards == sorted(INSPECTION.heads, key=measured.importance.get)


def test_language_scores_stand_beside_their_baselines(visit):
    tab = visit(INSPECTION, "#view=language")
    expect(tab.locator("#syntax td")).to_contain_text(["det", "L0H0", "93.9%", "51.7% at +1", "1,800"])
    expect(tab.locator("#coreference td")).to_contain_text(["L2H3", "86.0%", "50.0%", "400"])


def test_parts_that_were_not_measured_are_absent_with_the_reason(visit):
    bare = {"importance": {}, "wiring": None, "syntax": {}, "coreference": None}
    tab = visit(with_measured(INSPECTION, **bare, notes=["It has no task head."]))
    expect(tab.locator("#tabs button")).to_have_text(["Heads", "Cache"])
    expect(tab.locator("#colour")).to_have_value("entropy")
    expect(tab.locator("body")).to_contain_text("It has no task head.")
    assert "mportance" not in tab.inner_text("#panel")


@pytest.mark.parametrize(
    ("inspection", "width"),
    [
        pytest.param(lambda: made_up(even(1, 1), tokens=1), 1024, id="one head and one token"),
        pytest.param(lambda: made_up(PRUNED), 1024, id="pruned"),
        pytest.param(lambda: made_up(even(6, 32, 8)), 360, id="wide, on a phone"),
        pytest.param(
            lambda: with_measured(INSPECTION, importance=dict.fromkeys(INSPECTION.heads, 0.0)),
            768,
            id="nothing matters",
        ),
    ],
)
def test_every_view_fits_the_window_and_shows_only_numbers(visit, inspection, width):
    tab = visit(inspection(), width=width)
    for button in tab.locator("#tabs button").all():
        button.click()
        assert tab.evaluate("document.documentElement.scrollWidth") <= width, button.inner_text()
        drawn = tab.inner_html("#views")
        assert not any(word in drawn for word in ("NaN", "undefined", "null", "Infinity", "[object"))
