"""The cache panel gives `calc`'s numbers."""

from dataclasses import replace

import pytest
import torch
from report.page.made_up import PRUNED, even, made_up, outline
from report.page.reading import tab_button

import manyheads
from manyheads.api.calc import calc
from manyheads.plan import Keep
from manyheads.units import format_bytes

from support.tiny import tiny_model, tiny_tokenizer
from support.windowed import held_bytes
from support.windowed import windowed as with_windows

RECORD = {
    "format_version": 1,
    "d_head": 8,
    "layers": {
        f"L{n}": {"heads": list(kv), "kv_of_head": list(kv.values()), "original_heads": 4}
        for n, kv in enumerate(PRUNED)
    },
}


def cache_page(visit, family, extra=None, **overrides):
    config = tiny_model(family, **overrides).config.to_dict() | (extra or {})
    return config, visit(replace(made_up(even(2, 4)), config=config), "#view=cache")


def shown_bytes(tab):
    count = int(tab.each("output[name=total]", "node.dataset.bytes")[0])
    assert tab.text("output[name=total]") == format_bytes(count)
    return count


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "t5"])
def test_every_control_agrees_with_calc(visit, family):
    config, tab = cache_page(visit, family)

    def calculated(**settings):
        answer = calc(config, **settings).to_dict()
        return answer["cache_bytes"] + answer["cross_cache_bytes"]

    assert shown_bytes(tab) == calculated()
    # The last is past what a float holds exactly.
    for context, batch, dtype, kv_heads in [(3, 7, "int4", 4), (10**9 - 1, 10**9 - 3, "fp32", 1)]:
        tab.set("#context", str(context))
        tab.set("#batch", str(batch))
        tab.click('[aria-label="Precision"] button', dtype)
        tab.click('[aria-label="KV heads"] button', str(kv_heads))
        assert shown_bytes(tab) == calculated(context=context, batch=batch, dtype=dtype, kv_heads=kv_heads)


@pytest.fixture(scope="module")
def windowed():
    keeps = [Keep(16), Keep()], [Keep(64, (4, 2)), Keep(16, (3, 1))]
    layers = [
        outline(index, kv, kept) for index, (kv, kept) in enumerate(zip(even(2, 4, 2), keeps, strict=True))
    ]
    inspection = replace(made_up(even(2, 4, 2)), layers=layers)
    config = tiny_model("llama", num_hidden_layers=2).config.to_dict()
    return replace(inspection, config=config | {"manyheads": inspection.plan.to_record()})


def test_a_windowed_checkpoint_shows_what_each_head_keeps(visit, windowed):
    tab = visit(windowed, "#L1H0&sort=value_bits")
    assert "3 of 4 KV heads have a window" in tab.text(".findings")
    assert tab.texts(".cell")[::2] == ["16", "all", "644/2", "163/1"]
    # Of 160 tokens, 4 + 64 + 16 spare ones are exact, in 32 bytes each. All have 4 + 2 bytes of bits, and two scales.
    assert tab.text("#keeps") == (
        "KV head 0 keeps the first 4 tokens and the last 64 exactly, and those between as 4-bit keys and 2-bit "
        f"values. After 160 tokens that is {format_bytes(84 * 32 + 160 * 8)}, or 78% of a whole 16-bit cache. "
        "It also serves L1H1."
    )
    tab.press("k")
    assert "the last 16 exactly, and drops those between" in tab.text("#keeps")
    tab.press("ll")
    assert "keeps every token exactly" in tab.text("#keeps")
    tab.click(tab_button("table"))
    assert tab.texts("#head-table td[style]")[::2] == ["16", "2", "1", "0"]


def test_a_windowed_checkpoints_cache_is_that_of_calc_and_of_its_plan(visit, windowed):
    tab = visit(windowed, "#view=cache")
    for context in (1, 36, 37, 85, 1000):
        tab.set("#context", str(context))
        answer = calc(windowed.config, context=context)
        assert shown_bytes(tab) == answer.cache_bytes == windowed.plan.cache_bytes(context)
    assert tab.text("output[name=per-token]") == format_bytes(answer.cache_bytes_per_token)
    assert f"hold the cache to {answer.cache_bytes / 128_000:.0%} of the 125 KiB" in tab.text(".answer")
    assert tab.texts('[aria-label="KV heads"] button') == ["windowed", "4", "2", "1"]


def test_the_page_of_a_live_model_with_bits_counts_what_its_real_cache_holds(visit):
    model = with_windows(tiny_model("llama"))
    census = manyheads.inspect(model, tokenizer=tiny_tokenizer("llama"), tokens=64)
    tab = visit(census._inspection, "#L0H0&dtype=fp32&context=100")
    assert "the last 3 exactly, and those between as 2-bit keys and 3-bit values" in tab.text("#keeps")
    tab.click(tab_button("cache"))
    with torch.no_grad():
        cache = model(torch.arange(4, 104)[None], use_cache=True).past_key_values
    assert shown_bytes(tab) == held_bytes(cache)


def test_a_pruned_model_is_counted_layer_by_layer_and_a_bad_number_is_named(visit):
    config, tab = cache_page(visit, "llama", {"manyheads": RECORD}, num_hidden_layers=4)
    tab.set('[aria-label="Context, doubling"]', "12")
    for typed in ("", "-4", "1.5", "1e30"):
        tab.set("#context", typed)
        assert shown_bytes(tab) == calc(config, context=4096).cache_bytes
        assert tab.text("#context-problem").endswith(
            "from 1 to 1,000,000,000. The figures are still for 4,096."
        )
    tab.set("#context", "4096")
    assert tab.texts(".problem") == ["", ""]


@pytest.mark.parametrize(
    ("extra", "reason"), [({}, "keeps no KV cache"), ({"hidden_size": "wide"}, "could not be worked out")]
)
def test_without_a_cache_the_page_says_why(visit, extra, reason):
    _, tab = cache_page(visit, "bert", extra)
    assert reason in tab.text("#footer")
    assert "Cache" not in tab.texts("#tabs button")
    assert tab.shows("#map") and "view=cache" in tab.text("#notice")


def test_on_a_phone_the_result_is_in_sight_while_any_control_is_used(visit):
    tab = visit(made_up(even(2, 4)), "#view=cache", width=360)
    tab.resize(360, 480)
    for control in ("#context", '[aria-label="KV heads"] button'):
        tab.click(control)
        total = tab.box("output[name=total]")
        assert 0 <= total["top"] < total["bottom"] <= tab.box(control)["top"] < 480
