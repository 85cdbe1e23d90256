"""What the lines and the heatmap show."""

import pytest
import torch
from playwright.sync_api import expect
from report.page.made_up import even, made_up

import manyheads

from support.tiny import tiny_model, tiny_tokenizer

HEATMAP = ".heatmap-figure canvas"


def inspected(family, **keywords):
    model = tiny_model(family, backend="eager")
    return model, manyheads.inspect(
        model, tokenizer=tiny_tokenizer(family), tokens=128, **keywords
    )._inspection


def weight_under_pointer(tab, query, key, rows, columns):
    box = tab.locator(HEATMAP).bounding_box()
    x, y = (key + 0.5) * box["width"] / columns, (query + 0.5) * box["height"] / rows
    tab.locator(HEATMAP).hover(position={"x": x, "y": y})
    return float(tab.inner_text("#tooltip strong").removesuffix("%")) / 100


def top_right_is_painted(tab):
    return tab.locator(HEATMAP).evaluate(
        "c => c.getContext('2d').getImageData(c.width - 2, 1, 1, 1).data[3] > 0"
    )


def test_pointing_at_a_token_shows_where_it_looks(visit, known):
    tab = visit(known, "#L0H0&text=2")
    before = tab.locator(".lines canvas").evaluate("canvas => canvas.toDataURL()")
    tab.locator(".token", has_text="x").last.hover()
    labels = [token.strip() or "␣" for token in known.texts[1][0].tokens]
    previous = labels[len(labels) - labels[::-1].index("x") - 2]
    expect(tab.locator(".lines .keys .target")).to_have_text([previous])
    expect(tab.locator(".readout")).to_have_text(f"x looks at {previous} 100%")
    assert tab.locator(".lines canvas").evaluate("canvas => canvas.toDataURL()") != before
    assert not top_right_is_painted(tab)


def test_a_pinned_token_stays_while_the_head_changes(visit, known):
    tab = visit(known, "#L0H0&text=2")
    tab.locator(".lines .queries bdi").last.click()
    tab.click('.cell[data-head="L0H3"]')
    expect(tab.locator(".readout")).to_contain_text("looks at <s> 100%")
    tab.get_by_label("Hide first token").check()
    expect(tab.locator(".token").first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    tab.select_option("#text", index=0)
    expect(tab.locator(".readout")).to_contain_text("Point at a token")


def test_an_encoder_shows_its_upper_triangle_with_the_models_own_weights(visit):
    model, inspection = inspected("bert", text="the cat and the dog")
    ids = torch.tensor([inspection.texts[0][0].example.ids])
    truth = model(ids, output_attentions=True).attentions[1][0, 2].detach()
    query, key = divmod(int(truth.triu(1).argmax()), len(truth))
    tab = visit(inspection, "#L1H2")
    assert top_right_is_painted(tab)
    assert weight_under_pointer(tab, query, key, *truth.shape) == pytest.approx(
        truth[query, key].item(), abs=0.01
    )


def test_cross_attention_is_target_by_source_with_both_sets_of_labels(visit):
    model, inspection = inspected("t5", text="1,2,3,", target="4;")
    example = inspection.texts[0][0].example
    outputs = model(
        torch.tensor([example.ids]),
        decoder_input_ids=torch.tensor([example.decoder_ids]),
        output_attentions=True,
    )
    tab = visit(inspection, "#cross.L1H3")
    source, target = [*"1,2,3,", "</s>"], ["<pad>", "4", ";"]
    expect(tab.locator(".heatmap-figure .rows span")).to_have_text(target)
    expect(tab.locator(".heatmap-figure .columns span")).to_have_text(source)
    expect(tab.locator(".lines .queries bdi")).to_have_text(target)
    expect(tab.locator(".lines .keys bdi")).to_have_text(source)
    box = tab.locator(HEATMAP).bounding_box()
    assert box["height"] / box["width"] == pytest.approx(3 / 7, abs=0.01)
    truth = outputs.cross_attentions[1][0, 3, 2, 5].item()
    assert weight_under_pointer(tab, 2, 5, 3, 7) == pytest.approx(truth, abs=0.01)

    # Induction cannot apply to cross-attention, which is not the same as a score of zero.
    expect(tab.locator('.score[data-role="induction"]')).to_have_count(0)
    tab.select_option("#colour", "induction")
    expect(tab.locator(".cell.absent")).to_have_count(8)
    tab.click('.cell[data-head="dec.L0H0"]')
    expect(tab.locator(".lines .keys bdi")).to_have_text(target)


def test_pieces_of_one_character_are_readable(visit):
    tab = visit(inspected("gpt2", text="東京 🙂")[1])
    labels = tab.locator(".lines .queries bdi").all_inner_texts()
    assert labels[1:7] == ["東¹", "東²", "東³", "京¹", "京²", "京³"]
    assert labels[-1] == "🙂⁴"
    assert "\ufffd" not in tab.inner_text("body")


def test_a_long_text_inflates_only_the_layers_that_are_shown(visit):
    inspection = made_up(even(4, 3), tokens=512)
    tab = visit(inspection, "#L0H0")
    tab.evaluate("""() => {
        window.inflations = 0;
        window.DecompressionStream = new Proxy(DecompressionStream, {
            construct: (stream, parts) => (inflations++, new stream(...parts)),
        });
    }""")
    tab.keyboard.type("lljk")
    expect(tab.locator("#panel[aria-busy=false] h2")).to_have_text("L0H2")
    assert tab.evaluate("inflations") == 1
    tab.locator(".run").press("End")
    strongest = inspection.texts[0][1]["L0"][2, -1].argmax()
    expect(tab.locator(".readout")).to_contain_text(f"w511 looks at w{strongest} ")
    assert tab.locator(".lines").evaluate("box => box.scrollTop") > 0
