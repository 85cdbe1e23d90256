import pytest
from selenium.webdriver import Keys

import manyheads

from support.browser import BROWSERS, Tab, stop_browsers
from support.hand_built import hand_built
from support.tiny import tiny_model, tiny_tokenizer

TEXT = "q z x j k <b>&\nq z x"


def page_of(explanation, folder, roles=False):
    explanation.save(folder / "why.html", roles=roles)
    return (folder / "why.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """A model with hand-set weights, in which L0H0 looks one token back, and L1H0 is an induction head."""
    explanation = manyheads.explain(hand_built(), TEXT, tokenizer=tiny_tokenizer(), generate=3)
    yield explanation, page_of(explanation, tmp_path_factory.mktemp("page"), roles=True)
    stop_browsers()


@pytest.fixture
def tab(request, tmp_path):
    tab = Tab(getattr(request, "param", "chromium"), tmp_path)
    yield tab
    assert tab.faults() == []


def numbers(tab, selector):
    return [float(text.replace("\N{MINUS SIGN}", "-")) for text in tab.texts(f"{selector} .number")]


@pytest.mark.parametrize("tab", BROWSERS, indirect=True)
def test_a_word_leads_to_its_source_its_head_and_the_head_that_wrote_the_key(tab, known):
    explanation, page = known
    word = explanation.answer[1]
    source = word.by_source().index(max(word.by_source()))
    tab.open(page)
    assert "<b>&" in tab.text(".sources")
    assert "direct effects" in tab.text("#footer") and "left out" in tab.text("#footer")
    tab.click("#word-1")
    assert sum(numbers(tab, "#panel > .effects")) == pytest.approx(word.logit, abs=0.05)
    tab.click(f"#token-{source}")
    assert "L1H0Induction" in tab.text("#panel .row")
    assert numbers(tab, "#panel")[0] == pytest.approx(word.head_effects["L1H0"][source].item(), abs=0.02)
    tab.click("#panel a.row")
    score = explanation.why("L1H0", word.position, source).score
    assert sum(numbers(tab, ".sides > :last-child")) == pytest.approx(score, rel=2e-3, abs=0.05)
    assert "L0H0Previous token" in tab.text(".sides > :last-child .row")
    tab.click(".sides > :last-child a.row")
    assert tab.fragment().endswith(f"_L0H0-{source}-{source - 1}")
    assert tab.texts("#route .taken text") == ["L1H0", "L0H0"]
    tab.back()
    assert tab.text("#panel h2").startswith("Why L1H0")


def test_the_keyboard_alone_goes_down_and_up_on_a_phone(tab, known):
    tab.open(known[1], width=360, height=640)
    tab.press("]ddd")
    deepest = tab.fragment()
    assert tab.text("#panel h2").startswith("Why L0H0")
    assert 0 <= tab.box("#panel h2")["top"] < 640
    assert tab.js("document.documentElement.scrollWidth") <= 360
    tab.press(Keys.ESCAPE + "u")
    source = int(tab.fragment().rpartition("=")[2])
    tab.press(Keys.ARROW_LEFT, on=".sources")
    assert tab.fragment() == f"#word=2&source={source - 1}"
    assert tab.open(known[1], deepest).text("#panel h2").startswith("Why L0H0")


def test_a_link_to_what_the_page_lacks_says_so(tab, known):
    assert "--head L1H0 --query 1 --key 5" in tab.open(known[1], "#path=L1H0-1-5").text("#panel")
    assert "does not have" in tab.open(known[1], "#path=L9H0-1-1").text("#notice")


def test_a_page_for_one_score_shows_an_encoder_decoders_two_texts(tab, tmp_path):
    request = {"tokenizer": tiny_tokenizer("t5"), "token": " she had not", "head": "cross.L1H2"}
    explanation = manyheads.explain(tiny_model("t5"), "It was the best", **request)
    tab.open(page_of(explanation, tmp_path))
    assert tab.texts(".sources .from") == [explanation.decoder_tokens[-1].strip()]
    assert tab.texts(".sources .to") == [explanation.tokens[explanation.key].strip()]
    assert "and not the others" in tab.text("#panel")
    tab.click("#token-0")
    assert tab.fragment() == f"#path=cross.L1H2-{explanation.query}-0"
