"""The page as a file: its size, its version, strangers' strings in it, and its life in a notebook."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from report.page.made_up import even, made_up, with_measured

from manyheads.report.escaping import displayable, visible
from manyheads.report.page.data import notebook_html, page_html
from manyheads.report.page.findings import findings

HOSTILE = "</script></title><!--<script><img src=x onerror=alert(1)>\"'&amp; {{7*7}} $&\n\u202e\ud800"
LITERAL = HOSTILE[:-3] + "↵⟨U+202E⟩⟨U+D800⟩"


def test_a_page_of_gpt2s_shape_with_128_tokens_is_at_most_3_mb_and_has_a_version():
    page = page_html(made_up(even(12, 12), tokens=128))
    assert len(page.encode()) <= 3_000_000
    assert json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page)[1])["format_version"] == 1


def test_hostile_strings_show_literally_wherever_they_come_from(visit):
    inspection = made_up(even(2, 2), tokens=2)
    (showing, maps), wiring = inspection.texts[0], inspection.measured.wiring
    pairs = [(HOSTILE, HOSTILE)]
    inspection = with_measured(
        replace(
            inspection,
            model=HOSTILE,
            texts=[(replace(showing, text=HOSTILE, tokens=[HOSTILE] * 2), maps)] * 2,
        ),
        notes=[HOSTILE],
        syntax={HOSTILE: inspection.measured.syntax["det"], "constructor": inspection.measured.syntax["det"]},
        wiring=replace(
            wiring, heads={head: replace(each, writes=pairs) for head, each in wiring.heads.items()}
        ),
    )
    tab = visit(inspection, width=400)
    assert tab.title() == f"{LITERAL} · manyheads"
    for place in ("h1", "#text option", ".token", ".lines bdi", ".pairs >> nth=1 >> bdi", "#footer p"):
        assert tab.locator(place).first.text_content() == LITERAL, place
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400
    tab.get_by_role("button", name="Language").click()
    assert tab.locator("#syntax td:first-child").all_text_contents() == [LITERAL, "constructor"]
    assert tab.locator("img").count() == 0


def test_two_pages_in_one_notebook_keep_to_themselves(visit, known):
    other = replace(made_up(even(2, 4)), model=HOSTILE)
    cells = notebook_html(known) + notebook_html(other)
    tab = visit(f'<meta charset="utf-8"><body data-jp-theme-light="false"><h1>Mine</h1>{cells}')
    first, second = (tab.locator("iframe").nth(place).content_frame for place in range(2))
    expect(second.locator("h1")).to_have_text(LITERAL)
    second.locator('.cell[data-head="L0H3"]').click()
    tab.keyboard.type("jt")
    first.locator(".findings .head-link", has_text="L0H0").first.press("Enter")
    expect(first.locator("#panel h2")).to_have_text("L0H0")
    expect(second.locator("#panel h2")).to_have_text("L1H3")
    expect(first.locator("html")).to_have_attribute("data-theme", "dark")
    expect(second.locator("html")).to_have_attribute("data-theme", "light")
    expect(tab.locator("h1")).to_have_css("font-size", "32px")
    assert "#" not in tab.url


def test_a_collapsed_cell_draws_itself_when_it_is_opened(visit):
    tab = visit(f'<meta charset="utf-8"><div hidden>{notebook_html(made_up(even(2, 2)))}</div>')
    tab.evaluate("document.querySelector('div').hidden = false")
    expect(tab.locator("iframe").content_frame.locator(".heatmap-figure canvas")).to_be_visible()


@given(st.text(st.characters()))
def test_any_string_becomes_one_line_that_can_be_saved_and_cannot_turn_round(text):
    shown = visible(text)
    assert shown.encode().decode() == visible(shown) == shown
    assert len(shown.splitlines()) <= 1
    assert not re.search("[\u200e\u200f\u202a-\u202e\u2066-\u2069]", shown)


@pytest.mark.parametrize("text", ["naïve café", "東京\u3000駅", "می\u200cروم", "👩\u200d🔬"])
def test_ordinary_writing_is_left_alone(text):
    assert visible(text) == text


def test_numbers_that_json_cannot_hold_become_null():
    assert displayable([float("nan"), float("inf"), 0.123456, 10**20]) == [None, None, 0.1235, 10**20]


def test_the_opening_sentences_follow_the_numbers():
    inspection = made_up(even(2, 2))
    importance = dict(zip(inspection.heads, [1.0, 6.0, 0.5, 2.5], strict=True))
    said = findings(with_measured(inspection, findings={}, importance=importance))
    assert [finding.headline for finding in said] == [
        "No head has a speciality",
        "1 head holds 60% of the importance",
    ]
    assert said[1].text == "L0H1, L1H1 and L0H0 matter most. The lesser half of the heads holds 15%."
