"""The address holds what the reader sees, and Back retraces their steps."""

from report.page.made_up import PRUNED, made_up
from report.page.reading import cell, lit, selected, tab_button
from selenium.webdriver import Keys

# What a reader can see of each view: its text, and the state of its controls.
SEEN = """[document.querySelector(".view:not([hidden])").innerText,
    [...document.querySelectorAll("#search, .view:not([hidden]) :is(input, select, button)")]
        .map((node) => [node.value, node.checked, node.getAttribute("aria-pressed"), node.className])]"""


def test_back_returns_from_the_head_that_feeds_this_one(visit, known):
    tab = visit(known)
    tab.click(".earned .head-link", "L0H0")
    assert selected(tab) == "L0H0"
    tab.back()
    assert selected(tab) == "L1H0"

    tab.press(Keys.ENTER, on=".strongest-partners a")
    assert selected(tab) == "L0H0" and tab.js("document.activeElement.id") == "panel"
    # Moving by key leaves no steps behind.
    tab.press("lll")
    assert tab.text("#panel .back") == "← Back to L1H0"
    tab.press(Keys.TAB + Keys.ENTER)
    tab.wait("!location.hash").settle()
    assert selected(tab) == "L1H0" and not tab.shows(".back")


def test_a_link_shows_just_what_the_reader_saw_in_every_view(visit, known):
    tab = visit(known)
    tab.set("#colour", "entropy")
    tab.set("#text", "0")
    tab.click('.chip[data-role="previous_token"]')
    tab.click(".check input")
    tab.press(Keys.END, on=".run.queries")
    tab.set("#search", "layer 0 & more")
    choices = {
        "table": lambda: (tab.set("#sort", "induction"), tab.click("#order")),
        "circuits": lambda: (tab.click(".segmented button", "Values"), tab.set(".toolbar input", "45")),
        "importance": lambda: tab.click(".segmented button", "OV norm"),
        "cache": lambda: (
            tab.set("#context", "777"),
            tab.set("#batch", "3"),
            tab.click(".segmented button", "int4"),
            tab.click('[aria-label="KV heads"] button', "1"),
        ),
        "heads": lambda: None,
    }
    seen = {}
    for view, choose in choices.items():
        tab.click(tab_button(view))
        choose()
        seen[view] = tab.js(SEEN)
    tab.press("c")
    (link,) = tab.each("#share-link", "node.value")
    assert link == tab.driver.current_url

    tab = visit(known, link[link.index("#") :])
    assert not tab.shows("#notice")
    for view in choices:
        tab.click(tab_button(view))
        text, controls = tab.js(SEEN)
        assert [text, controls] == seen[view], view


def test_a_heads_link_keeps_the_text_the_colour_and_the_filter(visit, known):
    tab = visit(known, "#1.0&text=1&colour=induction")
    tab.click('.chip[data-role="induction"]')
    wanted = "#L0H0&text=1&colour=induction&role=induction"
    tab.hover(".earned .head-link", "L0H0")
    assert tab.each('.earned a[data-head="L0H0"]', "node.getAttribute('href')") == [wanted]
    tab.click(".earned .head-link", "L0H0")
    assert tab.fragment() == wanted
    tab.click(tab_button("cache"))
    tab.back()
    assert tab.shows("#map") and selected(tab) == "L0H0"


def test_an_address_that_names_what_is_not_there_says_so(visit):
    tab = visit(made_up(PRUNED), "#L0H1")
    assert f"no head “L0H1”, so the page shows {selected(tab)}" in tab.text("#notice")
    tab.click(cell("L2H1"))
    assert not tab.shows("#notice")

    wrong = ["text=7", "token=0", "role=constructor", "colour=__proto__", "context=-4", "view=x", "first=1"]
    tab.js("location.hash = arguments[0]", "&".join(["L3H1", "%E0", "zoom=2", *wrong]))
    tab.wait("!document.querySelector('#notice').hidden").settle()
    assert selected(tab) == "L3H1"
    assert all(part in tab.text("#notice") for part in ["zoom", *wrong])


def test_on_a_phone_a_link_opens_at_its_head_and_back_returns_to_the_map(visit, known):
    tab = visit(known, "#L0H1", width=390)
    assert 0 <= tab.box("#panel h2")["top"] < 740
    tab.click(cell("L0H3"))
    assert 0 <= tab.box("#panel h2")["top"] < 740
    tab.back()
    assert selected(tab) == "L0H1"


def test_back_undoes_a_filter_a_search_and_even_a_first_key_press_before_it_leaves_the_page(visit, known):
    tab = visit(known)
    opened = tab.driver.current_url
    tab.press("l")
    tab.click('.chip[data-role="previous_token"]')
    tab.press("layer 0", on="#search")
    for undone in ("#L0H0&role=previous_token", "#L1H1", ""):
        tab.back()
        tab.wait(f"location.hash === {undone!r}").settle()
    assert (tab.driver.current_url, selected(tab), len(lit(tab))) == (opened, "L1H0", len(known.heads))
    tab.press("b", on=cell("L1H0"))
    assert tab.driver.current_url == opened
