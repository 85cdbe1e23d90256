from xml.etree import ElementTree

import pytest
from selenium.webdriver import Keys

import manyheads
from manyheads.report.circuit_page.render import circuit_page

from support.browser import BROWSERS, Tab, stop_browsers
from support.hand_built import hand_built
from support.tiny import tiny_model, tiny_tokenizer

HOSTILE = "</script><img src=x onerror=alert(1)>"
ROW = {"prompt": " of a in to of", "corrupt": " in a of to of", "answer": " a", "wrong": " and"}


@pytest.fixture(scope="session", autouse=True)
def stopped_at_the_end():
    yield
    stop_browsers()


def page_of(traced, **changes):
    return circuit_page(traced.to_dict() | changes, traced._parts, traced._shown)


@pytest.fixture(scope="module")
def induction():
    """L0H0 feeds the key of L1H0, which looks from the second " of" to the " a" after the first."""
    traced = manyheads.trace(hand_built(), tokenizer=tiny_tokenizer(), prompts=[ROW], keep_edges=3)
    traced._shown[0].tokens[0] = HOSTILE
    return page_of(traced, model=HOSTILE, notes=[HOSTILE])


@pytest.fixture(scope="module")
def dense():
    """A random model, with all of its edges."""
    return manyheads.trace(tiny_model("gpt2"), tokenizer=tiny_tokenizer(), prompts=[ROW], edges=True)


@pytest.fixture
def tab(request, tmp_path):
    tab = Tab(getattr(request, "param", "chromium"), tmp_path)
    yield tab
    assert tab.faults() == []


def showing(tab, node):
    return tab.wait(f"document.querySelector('#panel h2')?.textContent === '{node}'")


@pytest.mark.parametrize("tab", BROWSERS, indirect=True)
def test_a_head_opens_its_pattern_and_leads_to_the_head_that_feeds_it(tab, induction):
    showing(tab.open(induction, "#node=logits"), "logits")
    assert tab.texts("#graph .node") == ["logits", "L1H0", "L0H0", "embed"]
    assert HOSTILE in tab.text("h1")
    tab.click('[data-node="L1H0"]')
    assert tab.text("#readout").startswith("of looks most at a (")
    assert tab.texts("#tokens .token")[0] == HOSTILE
    tab.click("#panel a", "L0H0")
    assert tab.text("#readout").startswith("of looks most at to (")
    tab.press(Keys.LEFT, on="#tokens")
    assert tab.text("#readout").startswith("to looks most at in (")
    tab.back()
    showing(tab, "L1H0")


def test_the_page_fits_a_phone_and_says_when_a_link_names_no_node(tab, induction):
    tab.open(induction, "#node=L7H7", width=360).wait("document.querySelector('#panel h2')")
    assert tab.js("document.documentElement.scrollWidth") <= 360
    assert "node=L7H7" in tab.text("#notice")


def test_the_edges_and_the_faithfulness_follow_the_slider_and_a_link_keeps_them(tab, dense):
    showing(tab.open(page_of(dense), "#node=logits&edges=20"), "logits")
    points = {point.edges: point for point in dense.circuit.curve}
    rings = set()
    for size in (20, 50):
        assert len(tab.texts("#graph .edge")) == size
        assert f"strongest {size} edges" in tab.text("#drawn-verdict")
        assert tab.text("#drawn-verdict b") == f"{points[size].faithfulness:.2f}".replace("-", "\u2212")
        assert f"edges={size}" in tab.fragment()
        rings.add(tab.box("#curve .ring")["x"])
        tab.set("#drawn", [count for count in sorted(dense._parts) if count].index(50))
    assert len(rings) == 2

    saved = ElementTree.fromstring(saved_figure(tab))
    assert len(saved.findall(".//{*}path")) == 50
    assert {"embed", "logits", "hinders"} <= {text.text for text in saved.findall(".//{*}text")}
    assert all(path.get("stroke").startswith("rgb") for path in saved.findall(".//{*}path"))


def saved_figure(tab):
    """What the button would have the browser download."""
    tab.js("HTMLAnchorElement.prototype.click = function () { window.saved = this.href; }")
    tab.click("#save")
    return tab.js("decodeURIComponent(window.saved.slice('data:image/svg+xml,'.length))")


def test_the_panel_is_one_tab_from_the_graph_and_lists_every_edge(tab, dense):
    showing(tab.open(page_of(dense), "#node=MLP1"), "MLP1")
    tab.press(Keys.TAB + Keys.UP, on="#save")
    showing(tab, "logits")
    tab.press(Keys.TAB)
    assert tab.js("document.querySelector('#panel').contains(document.activeElement)")
    tab.click("#panel button", "Show all")
    assert len(tab.texts("#panel tbody tr")) == sum(edge.target == "logits" for edge in dense.edges) > 8


def test_a_circuit_that_fails_is_said_to_fail_with_its_error(tab, dense):
    failing = dense.to_dict()["circuit"] | {"faithfulness": 0.11, "faithfulness_error": 0.11}
    tab.open(page_of(dense, circuit=failing)).wait("document.querySelector('#panel h2')")
    assert tab.texts("#verdict b") == ["This circuit fails at the task.", "0.11 ± 0.11"]


def test_a_circuit_without_edges_has_a_page(tab):
    traced = manyheads.trace(tiny_model("gpt2"), tokenizer=tiny_tokenizer(), prompts=[ROW], keep_edges=0)
    assert showing(tab.open(page_of(traced)), "logits").texts("#graph .node") == ["logits", "embed"]
