"""The page of a vision or a speech model."""

from functools import cache

import pytest
from selenium.webdriver import Keys

import manyheads

from support.tiny_media import media_data, media_model, media_processor


@cache
def inspected(family):
    given = {"tokenizer": media_processor(family), "data": media_data(family, 2)}
    return manyheads.inspect(media_model(family), **given)._inspection


def test_the_patch_under_the_pointer_is_the_query(visit):
    inspection = inspected("clip")
    tab = visit(inspection, "#vision.L1H2")
    assert tab.text(".picture figcaption").startswith("The class token")
    side = tab.box(".picture canvas")["width"]
    tab.hover(".picture canvas", offset=(int(side * 3 / 8), int(-side / 8)))
    assert tab.text(".picture figcaption").startswith("The patch at row 1, column 3")
    levels = inspection.texts[0][1]["vision.L1"][2, 1 + 4 + 3, 1:]
    shown = float(tab.text(".picture figcaption").split("brightest gets ")[1].split("%")[0])
    assert shown == pytest.approx(100 * (levels.max() / 255) ** 2, abs=0.6)
    assert visit(inspection, "#text.L0H0").shows(".lines")


@pytest.mark.parametrize("stack", ["enc", "cross"])
def test_a_row_says_when_it_listens_most(visit, stack):
    inspection = inspected("whisper")
    tab = visit(inspection, f"#{stack}.L1H0")
    tab.press(Keys.ARROW_RIGHT * 3, on=".sound .queries")
    frame = inspection.texts[0][1][f"{stack}.L1"][0, 2].argmax()
    assert f"listens most at {0.02 * frame:.2f} s" in tab.text(".sound .readout")
    assert tab.texts(".sound .times span")[-1] == "1 s"
