"""Finding one's way among the heads: the map, the filter, search, the keyboard and links."""

import re

import pytest
from playwright.sync_api import expect
from report.page.made_up import PRUNED, made_up


def cell(tab, head):
    return tab.locator(f'.cell[data-head="{head}"]')


def expect_selected(tab, head):
    expect(tab.locator("#panel h2")).to_have_text(head)
    expect(cell(tab, head)).to_have_attribute("aria-pressed", "true")


def lit(tab):
    return tab.locator(".cell:not(.dimmed)").evaluate_all("cells => cells.map(cell => cell.dataset.head)")


def lightness(locator):
    colour = locator.evaluate("node => getComputedStyle(node).backgroundColor")
    return sum(map(int, re.findall(r"\d+", colour)[:3]))


def test_it_opens_on_the_induction_head_and_the_text_that_repeats(visit, known):
    tab = visit(known)
    expect_selected(tab, "L1H0")
    expect(tab.locator(".cell")).to_have_count(8)
    expect(tab.locator(".findings")).to_contain_text("1 induction head")
    expect(tab.locator(".run")).to_have_text("<s>q z x j k q z x j k")


def test_a_click_shows_a_heads_role_with_its_evidence(visit, known):
    tab = visit(known)
    cell(tab, "L0H0").hover()
    expect(tab.locator("#tooltip")).to_contain_text("Previous token")
    cell(tab, "L0H0").click()
    expect_selected(tab, "L0H0")
    evidence = known.measured.findings["previous_token"][known.heads[0]]
    shown = tab.locator('.earned[data-role="previous_token"]')
    for words in (
        f"{evidence.score:.2f}",
        f"threshold {evidence.threshold:.2f}",
        "chance 0.0",
        evidence.detail,
    ):
        expect(shown).to_contain_text(words)
    tab.locator('.thumbnail[data-head="L0H2"]').click()
    expect_selected(tab, "L0H2")


def test_the_map_takes_the_colour_of_any_score_in_either_theme(visit, known):
    tab = visit(known, scheme="dark")
    tab.select_option("#colour", "previous_token")
    assert lightness(cell(tab, "L0H0")) > lightness(cell(tab, "L1H0")) + 300
    assert lightness(tab.locator("html")) < 100
    tab.click("#theme")
    assert lightness(cell(tab, "L0H0")) < lightness(cell(tab, "L1H0")) - 300
    assert lightness(tab.locator("html")) > 700


def test_a_filter_lights_its_heads_and_moves_none(visit, known):
    tab = visit(known)
    before = cell(tab, "L0H1").bounding_box()
    tab.click('.chip[data-role="duplicate_token"]')
    expect_selected(tab, "L0H1")
    assert lit(tab) == ["L0H1"]
    assert cell(tab, "L0H1").bounding_box() == before
    tab.keyboard.press("Escape")
    assert len(lit(tab)) == 8


def test_search_takes_ids_layers_and_roles(visit, known):
    tab = visit(known)
    wanted = {
        "l0h2": ["L0H2"],
        "0.3": ["L0H3"],
        "L1": ["L1H0", "L1H1", "L1H2", "L1H3"],
        "h1": ["L0H1", "L1H1"],
        "Previous tok": ["L0H0"],
        "induction L0": [],
        "(*": [],
    }
    for query, heads in wanted.items():
        tab.fill("#search", query)
        assert lit(tab) == heads, query
    expect(tab.locator("#results")).to_contain_text("No head matches")
    tab.fill("#search", "dupl")
    tab.get_by_role("option", name="L0H1").click()
    expect_selected(tab, "L0H1")


def test_the_keyboard_alone_reaches_heads_texts_and_tokens(visit, known):
    tab = visit(known)
    tab.keyboard.type("/l0")
    for key, head in [("ArrowDown", "L1H0"), ("Enter", "L0H1"), ("ArrowRight", "L0H2"), ("j", "L1H2")]:
        tab.keyboard.press(key)
        expect_selected(tab, head)
    expect(cell(tab, "L1H2")).to_be_focused()
    tab.keyboard.press("]")
    expect(tab.locator(".run")).to_contain_text("the cat")
    tab.locator(".run").press("End")
    expect(tab.locator(".token").last).to_contain_class("focus")
    tab.keyboard.press("?")
    expect(tab.locator("#keys")).to_be_visible()


def test_the_address_holds_what_is_shown(visit, known):
    tab = visit(known, "#0.2&text=1&colour=induction")
    expect_selected(tab, "L0H2")
    expect(tab.locator("#colour")).to_have_value("induction")
    cell(tab, "L0H3").click()
    assert tab.url.endswith("#L0H3&text=1&colour=induction")
    tab.get_by_role("button", name="Cache").click()
    tab.go_back()
    expect(tab.locator("#map")).to_be_visible()
    tab.reload()
    expect_selected(tab, "L0H3")


@pytest.mark.parametrize("fragment", ["#L9H9", "#%E0&text=7&role=constructor&colour=__proto__"])
def test_an_address_that_names_nothing_opens_the_page_as_usual(visit, known, fragment):
    expect_selected(visit(known, fragment), "L1H0")


def test_pruned_heads_leave_gaps_and_keep_their_numbers(visit):
    tab = visit(made_up(PRUNED), "#L0H3")
    assert cell(tab, "L0H7").bounding_box()["x"] == cell(tab, "L3H7").bounding_box()["x"]
    expect(tab.locator(".gap")).to_have_count(4 * 8 - 11)
    groups = tab.locator(".kv-group").all_inner_texts()
    assert [" ".join(group.split()) for group in groups] == [
        "KV head 0 H0 H2 H3",
        "KV head 1 H5",
        "KV head 2 H7",
    ]
    for key, head in [("l", "L0H5"), ("j", "L2H1"), ("l", "L2H1"), ("j", "L3H1")]:
        tab.keyboard.press(key)
        expect_selected(tab, head)
