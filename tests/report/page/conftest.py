import pytest

import manyheads
from manyheads.report.page.data import page_html

from support.browser import BROWSERS, Tab, stop_browsers
from support.hand_built import hand_built
from support.tiny import tiny_tokenizer


@pytest.fixture(scope="session", autouse=True)
def stopped_at_the_end():
    yield
    stop_browsers()


@pytest.fixture(params=BROWSERS)
def visit(request, tmp_path):
    """Open an inspection's page, or any HTML, in each browser. An error, a dialog or a request fails the test."""
    tab = Tab(request.param, tmp_path)

    def open_page(inspection, fragment="", width=1440):
        page = inspection if isinstance(inspection, str) else page_html(inspection)
        return tab.open(page, fragment, width)

    yield open_page
    assert tab.faults() == []


@pytest.fixture(scope="session")
def known():
    """The inspection of a model with hand-set weights: L0H0 looks one token back, and L1H0 is induction."""
    texts = ["the cat and the dog", "q z x j k q z x j k"]
    return manyheads.inspect(hand_built(), tokenizer=tiny_tokenizer(), text=texts, tokens=256)._inspection
