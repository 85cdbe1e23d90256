"""The page as a file: its size, its version, strangers' strings in it, and its life in a notebook."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report.page.made_up import even, made_up, with_measured
from report.page.reading import cell, selected, tab_button
from selenium.webdriver import Keys

from manyheads.analysis.inspection import Evidence, Passage
from manyheads.report.escaping import displayable, visible
from manyheads.report.page.data import page_html
from manyheads.report.page.findings import findings

from support.browser import notebook

HOSTILE = "</script></title><!--<script><img src=x onerror=alert(1)>\"'&amp; {{7*7}} $&\n\u202e\ud800"
LITERAL = HOSTILE[:-3] + "↵⟨U+202E⟩⟨U+D800⟩"
LITERAL_NAME = LITERAL.split("/")[-1]  # a page names a model by its folder, and not by the path to it


def test_a_page_of_gpt2s_shape_with_128_tokens_is_at_most_3_mb_and_has_a_version():
    page = page_html(made_up(even(12, 12), tokens=128))
    assert len(page.encode()) <= 3_000_000
    assert json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page)[1])["format_version"] == 1


def test_hostile_strings_show_literally_wherever_they_come_from(visit):
    inspection = made_up(even(2, 2), tokens=2)
    (shown, maps), wiring = inspection.texts[0], inspection.measured.wiring
    pairs = [(HOSTILE, HOSTILE)]
    inspection = with_measured(
        replace(
            inspection,
            model=HOSTILE,
            texts=[(replace(shown, text=HOSTILE, tokens=[HOSTILE] * 2), maps)] * 2,
        ),
        notes=[HOSTILE.upper()],
        examples={head: [Passage([HOSTILE] * 2, 1, 0, 0.5, 0.1, [HOSTILE])] for head in inspection.heads},
        syntax={HOSTILE: inspection.measured.syntax["det"], "constructor": inspection.measured.syntax["det"]},
        wiring=replace(
            wiring,
            heads={
                head: replace(each, writes=pairs, suppresses=pairs) for head, each in wiring.heads.items()
            },
        ),
    )
    tab = visit(inspection, width=400)
    assert (tab.driver.title, tab.text("h1")) == (f"{LITERAL_NAME} · manyheads", LITERAL_NAME)
    for selector in ("#text option", ".token", ".lines bdi", ".examples .token"):
        assert tab.text(selector) == LITERAL, selector
    assert tab.text("#footer p") == LITERAL.upper()
    assert tab.texts(".pairs bdi")[-1] == LITERAL
    assert tab.js("document.documentElement.scrollWidth") <= 400
    tab.click(tab_button("language"))
    assert tab.texts("#syntax td:first-child") == [LITERAL, "constructor"]
    tab.js("location.hash = '<img src=x onerror=alert(1)>'")
    tab.wait("!document.querySelector('#notice').hidden")
    assert tab.texts("img") == []


def test_two_pages_in_one_notebook_keep_to_themselves_and_each_has_its_own_back(visit, known):
    other = replace(made_up(even(2, 4)), model=HOSTILE)
    tab = visit(notebook(page_html(known), page_html(other), body='<body data-jp-theme-light="false">'))
    entries = tab.js("history.length")
    tab.enter_frame(1)
    assert tab.text("h1") == LITERAL_NAME
    tab.press(Keys.ENTER + "jt", on=cell("L0H3"))
    assert (selected(tab), tab.js("document.documentElement.dataset.theme")) == ("L1H3", "light")

    tab.enter_frame(0)
    assert (selected(tab), tab.js("document.documentElement.dataset.theme")) == ("L1H0", "dark")
    tab.press(Keys.ENTER, on='.earned [data-head="L0H0"]')
    assert selected(tab) == "L0H0"
    tab.press("b")
    assert selected(tab) == "L1H0"
    tab.press("c")
    tab.wait("document.querySelector('#share-link').value === 'report.html#L1H0'")
    assert tab.shows("#share-framed")

    tab.js("top.document.body.dataset.jpThemeLight = 'true'")
    assert tab.js("document.documentElement.dataset.theme") == "light"
    assert tab.js("[top.location.hash, top.history.length]") == ["", entries]


def test_a_collapsed_cell_draws_itself_when_it_is_opened(visit):
    tab = visit(notebook(page_html(made_up(even(2, 2))), body="<body><div hidden>"))
    tab.js("document.querySelector('div').hidden = false")
    tab.enter_frame(0)
    tab.wait("document.querySelector('.heatmap-figure canvas')")
    assert tab.box(".heatmap-figure canvas")["width"] > 100 and tab.box(cell("L0H0"))["width"] > 20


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
        "No head is specialised",
        "1 head holds 60% of the importance",
    ]
    assert said[1].text == "L0H1, L1H1 and L0H0 matter most. The less important half of the heads holds 15%."


def test_a_models_one_role_is_named_in_a_whole_sentence():
    inspection = made_up(even(1, 2))
    found = {head: Evidence(0.5 + head.head / 4, None, 0.4, True) for head in inspection.heads}
    first = findings(with_measured(inspection, findings={"alignment": found}))[0]
    assert first.text == "The model has 2 alignment heads. The clearest is L0H1."
