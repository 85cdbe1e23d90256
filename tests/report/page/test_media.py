"""The page of a vision or a speech model, against the model's own attention."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from selenium.webdriver import Keys

import manyheads
from manyheads.analysis.shown_media import _levels_with_one_top

from support.tiny_media import media_data, media_model, media_processor

# The colour in the middle and near the corner of each of the 16 patches of a canvas.
PATCH_COLOURS = """Array.from({length: 16}, (_, patch) => [0.25, 0.12].map((inset) => {
    const cell = node.width / 4;
    const [x, y] = [(patch % 4 + inset) * cell, (Math.floor(patch / 4) + 0.5) * cell];
    return [...node.getContext("2d").getImageData(x, y, 1, 1).data];
}))"""


@cache
def inspected(family):
    """Two inputs, and the model's own output on each. The second image is nearly black."""
    data = media_data(family, 2)
    if family != "whisper":
        data[1] = Image.eval(data[1], lambda level: level // 32)
    model = media_model(family, "eager")
    given = {"tokenizer": media_processor(family), "data": data, "show_data": True}
    inspection = manyheads.inspect(model, **given)._inspection

    def own_output(example):
        inputs = {"decoder_input_ids": torch.tensor([example.decoder_ids])} if family == "whisper" else {}
        return model(example.media[None], **inputs, output_attentions=True)

    with torch.no_grad():
        return inspection, [family != "clip" and own_output(shown.example) for shown, _ in inspection.texts]


@pytest.mark.parametrize("number", [0, 1], ids=["bright", "dark"])
def test_the_most_attended_patch_is_marked_and_has_the_strongest_colour_on_any_image(visit, number):
    inspection, outputs = inspected("vit")
    tab = visit(inspection, f"#L1H2&text={number + 1}")
    side = tab.box(".picture .queries")["width"]
    tab.hover(".picture .queries", offset=(int(side * 3 / 8), int(-side / 8)))
    truth = outputs[number].attentions[1][0, 2, 1 + 4 + 3, 1:].numpy()
    top = int(truth.argmax())
    said = f"The patch at row 1, column 3 looks most at the patch at row {top // 4}, column {top % 4}, with "
    assert tab.text(".picture .readout").startswith(said)
    assert float(tab.texts(".picture .colour-key span")[-1][:-1]) == pytest.approx(100 * truth[top], abs=0.6)

    on_weights = np.array(tab.each(".picture .weights", PATCH_COLOURS)[0])
    lightness = on_weights[:, 1, :3].sum(-1)
    assert lightness.argmin() == top
    assert all(
        lightness[truth > weight + 0.02].max(initial=0) < lightness[n] for n, weight in enumerate(truth)
    )
    # Nothing veils the picture, and the white ring is on the top patch alone.
    on_picture = np.array(tab.each(".picture .queries", PATCH_COLOURS)[0])
    assert not on_picture[:, 1, 3].any()
    assert np.flatnonzero(on_picture[:, 0].min(-1) > 200).tolist() == [top]


def test_rounding_never_hides_which_weight_is_largest():
    pattern = torch.rand(50, 196, generator=torch.Generator().manual_seed(0)).div(10).softmax(-1)
    levels = _levels_with_one_top(pattern)
    assert levels.argmax(-1).tolist() == pattern.argmax(-1).tolist()
    assert np.abs((levels / 255) ** 2 - pattern.numpy()).max() < 0.001


def test_both_of_clips_towers_show_on_a_phone(visit):
    tab = visit(inspected("clip")[0], "#vision.L1H2", width=360)
    assert tab.text(".picture .readout").startswith("The class token looks most")
    assert tab.js("document.documentElement.scrollWidth") <= 360
    tab.click('.cell[data-head="text.L0H0"]')
    assert tab.shows(".lines")


def test_a_word_says_when_the_head_listens_most_and_hiding_spares_the_first_frame(visit):
    inspection, [output, _] = inspected("whisper")
    heard = inspection.texts[0][0].example.heard
    weights = output.cross_attentions[1][0].numpy()
    head, word = divmod(int(weights[..., heard:].sum(-1).argmin()), weights.shape[1])
    truth = weights[head, word]
    tab = visit(inspection, f"#cross.L1H{head}&text=1")
    for place in (".sound .run", ".sound .rows"):
        tab.hover("h1")
        tab.hover(f'{place} [data-index="{word}"]')
        assert f"listens most at {0.02 * truth[:heard].argmax():.2f} s" in tab.text(".sound .readout")
    shown = float(tab.text(".sound .readout").split()[-1].rstrip("%."))
    assert shown == pytest.approx(100 * truth[heard:].sum(), abs=1)
    assert tab.texts(".sound .times span")[-1] == "1 s"

    before = tab.each(".sound canvas:is(.queries, .padding)", "node.toDataURL()")
    assert tab.text(".check") == "Hide the padding"
    tab.click(".check input")
    after = tab.each(".sound canvas:is(.queries, .padding)", "node.toDataURL()")
    assert [one == other for one, other in zip(before, after, strict=True)] == [True, False]


@pytest.mark.parametrize("stack", ["enc", "cross"])
def test_a_head_that_rests_on_the_padding_is_not_said_to_listen(visit, stack):
    inspection = inspected("whisper")[0]
    shown, maps = inspection.texts[0]
    resting = np.full_like(maps[f"{stack}.L1"], 8)
    resting[..., -1] = 247
    tab = visit(replace(inspection, texts=[(shown, maps | {f"{stack}.L1": resting})]), f"#{stack}.L1H0")
    tab.press(Keys.ARROW_DOWN * 3, on=".sound canvas.queries")
    assert tab.text(".sound .readout").endswith(
        "rests on the padding after the recording. The recording itself gets 6%."
    )


def test_a_page_without_inputs_shows_the_scores_and_says_how_to_get_patterns(visit):
    tab = visit(replace(inspected("vit")[0], texts=[], data_left_out=True), "#L0H1&token=3")
    tab.press("]l")
    assert "--image" in tab.text("#no-pattern") and tab.text("#panel h2") == "L0H2" and tab.shows(".scores")
