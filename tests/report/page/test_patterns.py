"""What the sentence, the lines, the heatmap and the examples show."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from report.page.made_up import even, made_up, with_measured
from report.page.reading import cell, lit
from selenium.webdriver import Keys

import manyheads
from manyheads.analysis.inspection import Passage

from support.tiny import tiny_model, tiny_tokenizer

HEATMAP = ".heatmap-figure canvas"


@cache
def inspected(family, **keywords):
    model = tiny_model(family, backend="eager")
    census = manyheads.inspect(model, tokenizer=tiny_tokenizer(family), tokens=128, **keywords)
    return model, census._inspection


def showing(tokens):
    inspection = made_up(even(1, 2), tokens=len(tokens))
    ((shown, maps),) = inspection.texts
    return replace(inspection, texts=[(replace(shown, text="".join(tokens), tokens=tokens), maps)])


def point_in_heatmap(tab, query, key, rows, columns):
    box = tab.box(HEATMAP)
    across = ((key + 0.5) / columns - 0.5) * box["width"]
    down = ((query + 0.5) / rows - 0.5) * box["height"]
    tab.hover(HEATMAP, offset=(across, down))
    return tab.text("#tooltip strong")


def weight_under_pointer(tab, *where):
    return float(point_in_heatmap(tab, *where).removesuffix("%")) / 100


def top_right_is_painted(tab):
    return tab.each(HEATMAP, "node.getContext('2d').getImageData(node.width - 2, 1, 1, 1).data[3] > 0")[0]


def test_pointing_at_a_token_shows_where_it_looks(visit, known):
    tab = visit(known, "#L0H0&text=2")
    before = tab.each(".lines canvas", "node.toDataURL()")
    labels = [token.strip() or "␣" for token in known.texts[1][0].tokens]
    query = len(labels) - 1 - labels[::-1].index("x")
    tab.hover(f'.queries .token[data-index="{query}"]')
    assert tab.texts(".lines .keys .target") == [labels[query - 1]]
    assert tab.text(".readout") == f"x looks at {labels[query - 1]} 100%"
    assert tab.each(".lines canvas", "node.toDataURL()") != before
    assert not top_right_is_painted(tab)


def test_a_pin_stays_from_head_to_head_and_the_first_token_hides_from_every_view(visit, known):
    tab = visit(known, "#L0H0&text=2")
    tab.click(".lines .queries bdi:last-child")
    tab.click(cell("L0H3"))
    assert "looks at <s> 100%" in tab.text(".readout")
    assert tab.texts(".lines .keys .target") == ["<s>"]

    tab.click(".check input")
    assert "<s>" not in tab.text(".readout") and "100% is hidden" in tab.text(".readout")
    assert tab.texts(".lines .keys .target") == []
    assert tab.each(".token", "node.style.backgroundColor")[0] == ""
    count = len(known.texts[1][0].tokens)
    assert point_in_heatmap(tab, 5, 0, count, count) == "Hidden"
    tab.hover("h1")
    tab.set("#text", "0")
    assert "Point at a token" in tab.text(".readout")


def test_an_encoder_shows_its_upper_triangle_with_the_models_own_weights(visit):
    model, inspection = inspected("bert", text="the cat and the dog")
    ids = torch.tensor([inspection.texts[0][0].example.ids])
    truth = model(ids, output_attentions=True).attentions[1][0, 2].detach()
    query, key = divmod(int(truth.triu(1).argmax()), len(truth))
    tab = visit(inspection, "#L1H2")
    assert top_right_is_painted(tab)
    shown = weight_under_pointer(tab, query, key, *truth.shape)
    assert shown == pytest.approx(truth[query, key].item(), abs=0.01)


def test_cross_attention_names_each_row_by_the_token_that_it_predicts(visit):
    model, inspection = inspected("t5", text="1,2,3,", target="4;")
    example = inspection.texts[0][0].example
    decoder_ids = torch.tensor([example.decoder_ids])
    outputs = model(torch.tensor([example.ids]), decoder_input_ids=decoder_ids, output_attentions=True)
    tab = visit(inspection, "#cross.L1H3")
    source = [*"1,2,3,", "</s>"]
    predicted = ["4", ";", "</s>"]
    assert tab.texts(".heatmap-figure .rows span") == tab.texts(".lines .queries bdi") == predicted
    assert tab.texts(".heatmap-figure .columns span") == tab.texts(".lines .keys bdi") == source
    box = tab.box(HEATMAP)
    assert box["height"] / box["width"] == pytest.approx(3 / 7, abs=0.01)
    truth = outputs.cross_attentions[1][0, 3, 1, 5].item()
    assert weight_under_pointer(tab, 1, 5, 3, 7) == pytest.approx(truth, abs=0.01)
    assert tab.text(".readout").startswith("To predict ; after 4, it looks at")

    assert tab.text(".check") == "Hide </s>"
    tab.click(".check input")
    hidden = [point_in_heatmap(tab, 1, key, 3, 7) == "Hidden" for key in (0, 6)]
    assert hidden == [False, True]

    passage = inspection.measured.examples[inspection.heads[-1]][0]
    source, output = passage.tokens[: passage.output_start - 1], passage.tokens[passage.output_start :]
    assert passage.key < len(source) < passage.query
    assert tab.each(".examples .two-runs .run", "node.textContent")[:2] == ["".join(source), "".join(output)]

    # Induction cannot apply to cross-attention, which is not the same as a score of zero.
    assert not tab.shows('.score[data-role="induction"]')
    tab.set("#colour", "induction")
    assert len(tab.texts(".cell.absent")) == 8
    tab.click(cell("dec.L0H0"))
    assert tab.texts(".lines .keys bdi") == ["<pad>", "4", ";"]
    tab.press(Keys.END, on=".run.queries")
    assert tab.text(".readout").startswith(";, predicting </s>, looks at")

    for query, heads in {
        "cross-attention layer 1 head 3": ["cross.L1H3"],
        "decoder L0H1": ["dec.L0H1"],
        "1.2": ["enc.L1H2", "dec.L1H2", "cross.L1H2"],
    }.items():
        tab.set("#search", query)
        assert lit(tab) == heads


def test_pieces_of_one_character_are_readable(visit):
    tab = visit(inspected("gpt2", text="東京 🙂")[1])
    labels = tab.texts(".lines .queries bdi")
    assert labels[1:7] == ["東¹", "東²", "東³", "京¹", "京²", "京³"]
    assert labels[-1] == "🙂⁴"
    assert "\ufffd" not in tab.text(".sentence")


def test_right_to_left_text_reads_in_order_with_its_pieces_and_its_latin_words(visit):
    def right_to_left(tokens):
        lefts = visit(showing(tokens)).each(".queries .token", "node.getBoundingClientRect().left")
        return [token for _, token in sorted(zip(lefts, tokens, strict=True), reverse=True)]

    hebrew = ["<s>", "של", "ום¹", "ם²", " ע¹", "ע²", "ולם", ",", " זה", "."]
    assert right_to_left(hebrew) == hebrew
    assert right_to_left(["[CLS]", "שלום ", "G", "PT", " מה²", "7"]) == [
        "[CLS]",
        "שלום ",
        "PT",
        "G",
        " מה²",
        "7",
    ]
    assert right_to_left(["<s>", "He said ", "של¹", "ל²", "ום", " twice"])[::-1][2:5] == ["ום", "ל²", "של¹"]
    tab = visit(showing(hebrew))
    tab.press(Keys.HOME + Keys.LEFT, on=".run.queries")
    assert tab.text(".token.focus") == "של"


def test_on_a_phone_the_whole_readout_is_in_sight(visit):
    tab = visit(showing([f" extraordinarily{number}" for number in range(8)]), "#L0H0&token=8", width=390)
    readout = tab.box(".readout")
    targets = tab.each(".readout .target", "node.getBoundingClientRect().toJSON()")
    assert len(targets) == 3
    assert all(box["right"] <= readout["right"] and box["bottom"] <= readout["bottom"] for box in targets)


def test_the_selected_heads_examples_mark_the_token_that_looks_and_the_one_looked_at(visit):
    inspection = made_up(even(1, 2))
    passage = Passage(
        ["Mrs", " Dursley", "…", " Mrs", " D"], 3, 1, 0.83, 1.25, [" Dursley"], " D", None, [" Mrs"]
    )
    examples = {inspection.heads[0]: [passage, replace(passage, effect=None, promotes=[], suppresses=[])]}
    tab = visit(with_measured(inspection, examples=examples), "#L0H0")
    assert tab.each(".examples .focus", "node.dataset.index") == ["3", "3"]
    assert tab.texts(".examples .token[style]") == ["Dursley", "Dursley"]
    first, second = tab.texts(".examples .note")
    assert second == "Mrs looks at Dursley with 83%."
    assert (
        "promotes Dursley. It suppresses Mrs." in first and "on D changes by an estimated +1.25 nats" in first
    )
    tab.press("l")
    assert not tab.shows(".examples")


def test_a_long_text_inflates_only_the_layers_that_are_shown(visit):
    inspection = made_up(even(4, 2), tokens=300)
    tab = visit(inspection, "#L0H0")
    tab.js("""(() => {
        window.inflations = 0;
        window.DecompressionStream = new Proxy(DecompressionStream, {
            construct: (stream, parts) => (window.inflations++, new stream(...parts)),
        });
    })()""")
    tab.press("ljk")
    assert (tab.text("#panel h2"), tab.js("window.inflations")) == ("L0H1", 1)
    tab.press(Keys.END, on=".run.queries")
    strongest = inspection.texts[0][1]["L0"][1, -1].argmax()
    assert f"w299 looks at w{strongest} " in tab.text(".readout")
    assert tab.each(".lines", "node.scrollTop")[0] > 0
