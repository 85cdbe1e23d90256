import pytest
from selenium.webdriver import Keys

import manyheads
from manyheads.report.circuit_page.render import circuit_page

from support.browser import BROWSERS, Tab, stop_browsers
from support.hand_built import hand_built
from support.tiny import tiny_tokenizer

HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="session", autouse=True)
def stopped_at_the_end():
    yield
    stop_browsers()


@pytest.fixture(scope="module")
def page():
    """L0H0 feeds the key of L1H0, which looks from the second " of" to the " a" after the first."""
    row = {"prompt": " of a in to of", "corrupt": " in a of to of", "answer": " a", "wrong": " and"}
    traced = manyheads.trace(hand_built(), tokenizer=tiny_tokenizer(), prompts=[row], keep_edges=3)
    traced._shown[0].tokens[0] = HOSTILE
    return circuit_page(traced.to_dict() | {"model": HOSTILE, "notes": [HOSTILE]}, traced._shown)


@pytest.fixture(params=BROWSERS)
def tab(request, tmp_path):
    tab = Tab(request.param, tmp_path)
    yield tab
    assert tab.faults() == []


def test_a_head_opens_its_pattern_and_leads_to_the_head_that_feeds_it(tab, page):
    tab.open(page, "#node=logits")
    assert tab.texts("#graph .node") == ["logits", "L1H0", "L0H0", "embed"]
    assert HOSTILE in tab.text("h1")
    tab.press(Keys.ENTER, on='[data-node="L1H0"]')
    tab.wait("document.querySelector('#panel h2').textContent === 'L1H0'")
    assert tab.text("#readout").startswith("of looks most at a (")
    assert tab.texts(".tokens button")[0] == HOSTILE
    tab.click("#panel a", "L0H0")
    tab.wait("document.querySelector('#panel h2').textContent === 'L0H0'")
    assert tab.text("#readout").startswith("of looks most at to (")
    tab.back()
    tab.wait("document.querySelector('#panel h2').textContent === 'L1H0'")


def test_the_page_fits_a_phone_and_says_when_a_link_names_no_node(tab, page):
    tab.open(page, "#node=L7H7", width=390)
    assert tab.js("document.documentElement.scrollWidth") <= 390
    assert "no node L7H7" in tab.text("#panel")
