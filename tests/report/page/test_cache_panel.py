"""The cache panel gives `calc`'s numbers."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect
from report.page.made_up import PRUNED, even, made_up

from manyheads.api.calc import calc
from manyheads.units import format_bytes

from support.tiny import tiny_model

RECORD = {
    "format_version": 1,
    "d_head": 8,
    "layers": {f"L{n}": {"heads": list(kv), "kv_of_head": list(kv.values())} for n, kv in enumerate(PRUNED)},
}


def cache_page(visit, family, extra=None, **overrides):
    config = tiny_model(family, **overrides).config.to_dict() | (extra or {})
    return config, visit(replace(made_up(even(2, 4)), config=config), "#view=cache")


def shown_bytes(tab):
    total = tab.locator("output[name=total]")
    count = int(total.get_attribute("data-bytes"))
    assert total.inner_text() == format_bytes(count)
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
        tab.get_by_label("Context", exact=True).fill(str(context))
        tab.get_by_label("Batch", exact=True).fill(str(batch))
        tab.get_by_role("button", name=dtype).click()
        tab.get_by_label("KV heads").get_by_role("button", name=str(kv_heads)).click()
        assert shown_bytes(tab) == calculated(context=context, batch=batch, dtype=dtype, kv_heads=kv_heads)


def test_a_pruned_model_is_counted_layer_by_layer_and_a_bad_number_changes_nothing(visit):
    config, tab = cache_page(visit, "llama", {"manyheads": RECORD}, num_hidden_layers=4)
    tab.get_by_label("Context, doubling").fill("12")
    for typed in ("", "-4", "1.5", "1e30"):
        tab.get_by_label("Context", exact=True).fill(typed)
        assert shown_bytes(tab) == calc(config, context=4096).cache_bytes


@pytest.mark.parametrize(
    ("extra", "reason"), [({}, "keeps no KV cache"), ({"hidden_size": "wide"}, "could not be worked out")]
)
def test_without_a_cache_the_page_says_why(visit, extra, reason):
    _, tab = cache_page(visit, "bert", extra)
    expect(tab.locator("#footer")).to_contain_text(reason)
    expect(tab.get_by_role("button", name="Cache")).to_have_count(0)
    expect(tab.locator("#map")).to_be_visible()
