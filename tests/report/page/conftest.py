import os
import shutil
from itertools import count

import pytest
from playwright.sync_api import expect, sync_playwright

import manyheads
from manyheads.report.page.data import page_html

from support.hand_built import hand_built
from support.tiny import tiny_tokenizer

_NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    """One for each module: while Playwright runs, no other test could start an event loop."""
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def shared_tab(browser):
    """A new tab costs more than most tests do."""
    return browser.new_page()


@pytest.fixture
def visit(shared_tab, tmp_path):
    """Open an inspection's page, or any HTML, from a file. An error, a dialog or a request fails the test."""
    tab, faults, files, numbers = shared_tab, [], set(), count()

    def requested(request):
        if request.url not in files and not request.url.startswith("data:"):
            faults.append(request.url)

    listeners = {
        "request": requested,
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda message: faults.append(message.text),
        "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(inspection, fragment="", width=1440, scheme="light"):
        path = tmp_path / f"{next(numbers)}.html"
        path.write_text(
            inspection if isinstance(inspection, str) else page_html(inspection), encoding="utf-8"
        )
        files.add(path.as_uri())
        tab.mouse.move(0, 0)
        tab.set_viewport_size({"width": width, "height": 900})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(path.as_uri() + fragment)
        if not isinstance(inspection, str) and "view=" not in fragment:
            tab.wait_for_selector("#panel[aria-busy=false]")
        return tab

    yield open_page
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []


@pytest.fixture(scope="session")
def known():
    """The inspection of a model whose heads are written by hand: L0H0 looks one token back, and L1H0 is induction."""
    texts = ["the cat and the dog", "q z x j k q z x j k"]
    return manyheads.inspect(hand_built(), tokenizer=tiny_tokenizer(), text=texts, tokens=256)._inspection
