"""Finding one's way among the heads: the map, the filter, search and the keyboard."""

from dataclasses import replace

import pytest
from report.page.made_up import PRUNED, even, made_up, with_measured
from report.page.reading import cell, lightness, lit, selected, tab_button, table_rows
from selenium.webdriver import Keys


def test_it_opens_on_the_induction_head_and_a_click_shows_anothers_evidence(visit, known):
    tab = visit(known)
    assert selected(tab) == "L1H0"
    assert "1 induction head" in tab.text(".findings")
    assert tab.text(".run.queries") == "<s>q z x j k q z x j k"

    tab.hover(cell("L0H0"))
    assert "Previous token" in tab.text("#tooltip")
    tab.click(cell("L0H0"))
    evidence = known.measured.findings["previous_token"][known.heads[0]]
    shown = tab.text('.earned[data-role="previous_token"]')
    for words in (f"{evidence.score:.2f}", f"threshold {evidence.threshold:.2f}", evidence.detail):
        assert words in shown
    tab.click('.thumbnail[data-head="L0H2"]')
    assert selected(tab) == "L0H2"


def test_the_map_takes_the_colour_of_any_score_in_either_theme(visit, known):
    tab = visit(known)
    tab.set("#colour", "previous_token")
    assert lightness(tab, cell("L0H0")) < lightness(tab, cell("L1H0")) - 300
    assert lightness(tab, "html") > 700
    tab.click("#theme")
    assert lightness(tab, cell("L0H0")) > lightness(tab, cell("L1H0")) + 300
    assert lightness(tab, "html") < 100


def test_the_idlest_head_has_the_strongest_colour_and_sorts_first(visit):
    inspection = made_up(even(1, 3))
    found = inspection.measured.findings["idle"]
    idle = {
        head: replace(found[head], score=score, threshold=0.03, earned=score < 0.03)
        for head, score in zip(inspection.heads, [0.5, 0.001, 0.05], strict=True)
    }
    tab = visit(with_measured(inspection, findings={"idle": idle}), "#L0H1&colour=idle&sort=idle")
    busy, idlest, between = (lightness(tab, cell(head)) for head in inspection.heads)
    assert idlest < between < busy
    assert "at most 0.030" in tab.text(".earned")
    tab.click(tab_button("table"))
    assert table_rows(tab) == ["L0H1", "L0H2", "L0H0"]


def test_a_score_past_the_threshold_without_a_label_says_why_in_plain_sight(visit):
    inspection = made_up(even(1, 3))
    passing = replace(inspection.measured.findings["syntactic"][inspection.heads[0]], score=0.9, earned=False)
    cases = [replace(passing, withheld="Too few arcs."), replace(passing, detail="Unfocused.")]
    syntactic = dict(zip(inspection.heads, [*cases, replace(passing, score=0.79999)], strict=True))
    tab = visit(with_measured(inspection, findings={"syntactic": syntactic}), "#L0H0&colour=syntactic")
    assert "2 heads pass the threshold without earning the label" in tab.text(".meaning")
    assert tab.shows(".score .withheld") and "Too few arcs." in tab.text(".score .withheld")
    tab.press("l")
    assert "Unfocused." in tab.text(".score .withheld")
    tab.press("l")
    assert not tab.shows(".score .withheld")
    # The meaning of a score needs no pointer.
    tab.press(Keys.ENTER, on=".score")
    assert "dependency relation" in tab.text("details[open]")


def test_the_far_pasts_worth_takes_the_place_of_reach_and_colours_the_map_on_a_logarithmic_scale(visit):
    inspection = made_up(even(1, 3))
    worth = dict(zip(inspection.heads, [0.0, 0.003, 0.05], strict=True))
    statistics = {"far_past": worth, "reach": dict.fromkeys(worth, 900.0)}
    tab = visit(with_measured(inspection, statistics=statistics), "#L0H2&colour=far_past")
    assert "Far past: rank 1, estimated at 0.0500 nats" in tab.text(".panel-header")
    assert "L0H2 needs its far past most" in tab.text(".findings") and "Reach" not in tab.text("main")
    tab.set("#search", "far")
    assert lit(tab) == ["L0H2"]
    assert tab.shows('.score[data-role="retrieval"]')
    near, middling, far = (lightness(tab, cell(head)) for head in inspection.heads)
    assert near - 150 > middling > far + 150


def test_escape_undoes_one_thing_at_a_time(visit, known):
    tab = visit(known)
    before = tab.box(cell("L0H1"))
    tab.click('.chip[data-role="duplicate_token"]')
    assert (selected(tab), lit(tab), tab.box(cell("L0H1"))) == ("L0H1", ["L0H1"], before)
    for key, panel in [("?", "#keys"), ("c", "#share")]:
        tab.press(key)
        assert tab.shows(panel)
        tab.press(Keys.ESCAPE)
        assert not tab.shows(panel) and lit(tab) == ["L0H1"]

    tab.press("/h1")
    tab.press(Keys.ESCAPE)
    assert not tab.shows("#results") and tab.fragment() == "#L0H1&role=duplicate_token&search=h1"
    tab.press(Keys.ESCAPE)
    assert tab.fragment() == "#L0H1&role=duplicate_token"
    tab.press(Keys.ESCAPE)
    assert len(lit(tab)) == 8


def test_search_takes_ids_layers_and_roles_in_ordinary_words(visit, known):
    tab = visit(known)
    wanted = {
        "l0h2|0.2|L0 H2|layer 0 head 2|Layer 0, head 2|(0, 2)|l0.h2|head 0.2|head 2 in layer 0": ["L0H2"],
        "L1|layer 1|Layer-1|layer1|heads in layer 1|1": ["L1H0", "L1H1", "L1H2", "L1H3"],
        "h1|head 1": ["L0H1", "L1H1"],
        "L0H1, L1H2|0.1 1.2": ["L0H1", "L1H2"],
        "Previous tok|previous-token|previous_token|prev|previous token heads": ["L0H0"],
        "induction heads|Induction-head|the induction head in layer 1|induction L1": ["L1H0"],
        "induction L0|(*|layer 9|constructor|encoder": [],
    }
    for queries, heads in wanted.items():
        for query in queries.split("|"):
            tab.set("#search", query)
            assert lit(tab) == heads, query
    assert "No head matches" in tab.text("#results")
    tab.set("#search", "dupl")
    tab.click("#results [role=option]", "L0H1")
    assert selected(tab) == "L0H1"
    tab.press("/entropy" + Keys.ENTER)
    assert tab.fragment() == "#L0H1&view=table&sort=entropy"


def test_search_finds_the_heads_at_either_end_of_a_score(visit, known):
    tab = visit(known, width=360)
    importance, distance = known.measured.importance, known.measured.statistics["distance"]
    for query, scores, wanted in [
        ("least important heads", importance, min),
        ("unimportant", importance, min),
        ("most important", importance, max),
        ("local", distance, min),
        ("least local", distance, max),
        ("highest distance", distance, max),
    ]:
        tab.set("#search", query)
        first = tab.texts("#results [role=option] > strong")[0]
        assert first in lit(tab) and len(lit(tab)) == 2, query
        by_id = {str(head): score for head, score in scores.items()}
        assert by_id[first] == pytest.approx(wanted(scores.values()), rel=1e-3, abs=1e-9), query
    tab.set("#search", "far heads in layer 1")
    assert [head[:2] for head in lit(tab)] == ["L1"]

    assert 0 <= tab.box("#results")["left"] < tab.box("#results")["right"] <= 360
    # On a phone, the focus goes with the reader to the panel.
    tab.press(Keys.DOWN + Keys.ENTER)
    assert 0 <= tab.js("document.activeElement.getBoundingClientRect().top") < 740
    tab.press("/least important" + Keys.ENTER)
    assert tab.fragment().endswith("view=table&sort=importance&order=ascending")


def test_the_keyboard_alone_reaches_heads_texts_and_tokens(visit, known):
    tab = visit(known)
    tab.press("/l0")
    for key, head in [(Keys.DOWN, "L1H0"), (Keys.ENTER, "L0H1"), (Keys.RIGHT, "L0H2"), ("j", "L1H2")]:
        tab.press(key)
        assert selected(tab) == head
    assert tab.js("document.activeElement.dataset.head") == "L1H2"
    tab.press("]")
    assert "the cat" in tab.text(".run.queries")
    tab.press(Keys.END, on=".run.queries")
    assert tab.shows(".queries .token:last-child.focus")


def test_pruned_heads_leave_gaps_and_keep_their_numbers(visit):
    tab = visit(made_up(PRUNED), "#L0H3")
    assert tab.box(cell("L0H7"))["x"] == tab.box(cell("L3H7"))["x"]
    assert len(tab.texts(".gap")) == 4 * 8 - 11
    assert tab.texts(".kv-group") == ["KV head 0H0H2H3", "KV head 1H5", "KV head 2H7"]
    for key, head in [("l", "L0H5"), ("j", "L2H1"), ("l", "L2H1"), ("j", "L3H1")]:
        tab.press(key)
        assert selected(tab) == head
