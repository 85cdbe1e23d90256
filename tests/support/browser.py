"""Headless Chromium and Firefox behind one small interface. Each starts once for the whole run."""

import atexit
import os
import shutil
import time
from functools import cache
from itertools import count

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By

from manyheads.report.web.render import framed

BROWSERS = ("chromium", "firefox")

_PROGRAMS = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), "chromedriver"),
    "firefox": (("firefox",), "geckodriver"),
}
_CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}
_PATIENCE_SECONDS = 30
_running = []

# The pages' content security policy forbids every request, so an attempt at one shows up as a violation.
_FAULT_RECORDER = """<script>{
  const record = (fault) => (top.faults ??= []).push(String(fault));
  addEventListener("error", (event) => record(`${event.message} ${event.error?.stack}`));
  addEventListener("unhandledrejection", (event) => record(event.reason));
  addEventListener("securitypolicyviolation", (event) => record(`request for ${event.blockedURI}`));
  for (const name of ["log", "warn", "error"]) console[name] = record;
  window.alert = record;
}</script>"""


def recording_faults(page):
    assert "<title>" in page
    return page.replace("<title>", f"{_FAULT_RECORDER}<title>", 1)


def notebook(*pages, body="<body>"):
    """A stand-in for a notebook that has these pages as its outputs."""
    frames = "".join(framed(recording_faults(page)) for page in pages)
    return f'<!doctype html><meta charset="utf-8"><title>Notebook</title>{body}<h1>Mine</h1>{frames}'


@cache
def start(name):
    """The browser's driver. Where it is not installed the test skips, or in CI fails."""
    names, driver_name = _PROGRAMS[name]
    binary = next(filter(None, map(shutil.which, names)), None)
    driver_path = shutil.which(driver_name)
    if binary is None or driver_path is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{names[0]} and {driver_name} must both be on PATH")
    driver = _chromium(binary, driver_path) if name == "chromium" else _firefox(binary, driver_path)
    _running.append(driver)
    return driver


@atexit.register
def stop_browsers():
    """A test session calls this too, since a forked worker ends without running `atexit`."""
    start.cache_clear()
    while _running:
        _running.pop().quit()


def _chromium(binary, driver_path):
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


def _firefox(binary, driver_path):
    options = webdriver.FirefoxOptions()
    options.binary_location = binary
    options.add_argument("-headless")
    options.enable_bidi = True
    for name, value in _FIREFOX_PREFERENCES.items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver_path))


class Tab:
    """Elements are named by CSS selectors. Clicks and keys are real input, and wait for the page to settle."""

    def __init__(self, browser, folder):
        self.driver = start(browser)
        self._folder = folder
        self._numbers = count()
        self._faults = []

    def open(self, page, fragment="", width=1440, height=900):
        path = self._folder / f"{next(self._numbers)}.html"
        path.write_text(recording_faults(page), encoding="utf-8")
        self.faults()
        self.resize(width, height)
        self.driver.get(path.as_uri() + fragment)
        # On a busy machine, Firefox's driver can answer while the earlier page is still there.
        self.wait(f"location.href.startsWith({path.as_uri()!r}) && document.readyState === 'complete'")
        return self.settle()

    def resize(self, width, height):
        # A browser's window cannot be as narrow as a phone, but its viewport can.
        if self.js("[innerWidth, innerHeight]") == [width, height]:
            return
        if self.driver.name == "firefox":
            context = self.driver.current_window_handle
            self.driver.browsing_context.set_viewport(context, {"width": width, "height": height})
        else:
            metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def faults(self):
        """Every error, console message, dialog and request so far, in all the pages that were opened."""
        self.driver.switch_to.default_content()
        self._faults += self.js("(window.faults ?? []).splice(0)")
        return self._faults

    def js(self, expression, *arguments):
        return self.driver.execute_script(f"return ({expression})", *arguments)

    def each(self, selector, expression):
        """The expression's value for each matching `node`."""
        return self.js(
            f"[...document.querySelectorAll(arguments[0])].map((node) => ({expression}))", selector
        )

    def texts(self, selector):
        return self.each(selector, "node.textContent.replace(/\\s+/g, ' ').trim()")

    def text(self, selector):
        return self.texts(selector)[0]

    def box(self, selector):
        return self.each(selector, "node.getBoundingClientRect().toJSON()")[0]

    def shows(self, selector):
        return any(self.each(selector, "node.checkVisibility()"))

    def find(self, selector, text=None):
        """The first element that matches, or the first that also holds this text."""
        index = 0 if text is None else [text in found for found in self.texts(selector)].index(True)
        return self.driver.find_elements(By.CSS_SELECTOR, selector)[index]

    def wait(self, expression):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.js(expression):
            assert not self.js("top.faults?.length"), self.faults()
            assert time.monotonic() < deadline, f"still false: {expression}"
            time.sleep(0.02)
        return self

    def settle(self):
        return self.wait("!document.querySelector('.view:not([hidden]) [aria-busy=true]')")

    def hover(self, selector, text=None, offset=(0, 0)):
        """Point at the element, `offset` pixels from its middle."""
        element = self.find(selector, text)
        self.js("arguments[0].scrollIntoView({block: 'nearest', inline: 'nearest'})", element)
        ActionChains(self.driver, duration=0).move_to_element_with_offset(element, *offset).perform()

    def click(self, selector, text=None):
        self.hover(selector, text)
        ActionChains(self.driver, duration=0).click().perform()
        self.settle()

    def press(self, keys, on=None):
        if on is not None:
            self.js("document.querySelector(arguments[0]).focus()", on)
        ActionChains(self.driver, duration=0).send_keys(keys).perform()
        self.settle()

    def set(self, selector, value):
        """Give a field, a slider or a menu its value at once, as pasting or choosing does."""
        script = """((node, value) => {
            node.focus();
            node.value = value;
            for (const name of ["input", "change"]) node.dispatchEvent(new Event(name, {bubbles: true}));
        })(document.querySelector(arguments[0]), arguments[1])"""
        self.js(script, selector, value)
        self.settle()

    def back(self):
        self.driver.back()
        self.settle()

    def enter_frame(self, index):
        self.driver.switch_to.default_content()
        self.driver.switch_to.frame(index)
        self.settle()

    def fragment(self):
        return self.js("location.hash")
