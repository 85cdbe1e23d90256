"""A windowed model against a stock one that rounds and masks."""

import copy
import pickle
from functools import partial
from random import Random

import pytest
import torch
import transformers
from torch.testing import assert_close

import manyheads
from manyheads.modeling import attention
from manyheads.models.discovery import find_layers
from manyheads.models.layers import plan_of
from manyheads.plan import Keep, Plan
from manyheads.runtimes.transformers.formats import will_be_bundled

from support.tiny import (
    DECODERS,
    MORE_ENCODERS,
    MORE_SETTINGS,
    PAD,
    VOCABULARY,
    tiny_model,
    tiny_multimodal_gemma,
)
from support.windowed import Reference, held_bytes, mixed, random_keeps, windowed

pytestmark = pytest.mark.usefixtures("no_gradients")
close = partial(assert_close, atol=2e-4, rtol=1e-3)
CAUSAL = DECODERS + [family for family in MORE_SETTINGS if family not in MORE_ENCODERS]


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def with_reference(family="llama", choose=mixed, kept=None, backend=None, **overrides):
    model = windowed(tiny_model(family, backend=backend, **overrides), choose, kept)
    reference = Reference(tiny_model(family, backend="eager", **overrides), model)
    return model, partial(reference.clear_ids, vocabulary=VOCABULARY)


def random_ids(*shape):
    return torch.randint(4, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))


def in_chunks(model, ids, sizes, mask=None, cache=None, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits, end = [], 0
    for size in sizes:
        new = slice(end, end + size)
        end += size
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, new], "cache": cache}
        output = model(ids[:, new], use_cache=True, **inputs, **options)
        cache = output.cache
        logits.append(output.logits)
    return torch.cat(logits, 1), cache


def left_padded(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD, padding_side="left")


@pytest.mark.parametrize("family", CAUSAL)
def test_padded_rows_read_in_chunks_equal_each_row_of_the_reference(family):
    model, draw = with_reference(family)
    rows, expected = zip(*(draw(length) for length in (36, 31, 17)), strict=True)
    ids = left_padded(rows)
    # Stock linear attention heeds padding only in its first pass.
    opening = [32] if family == "qwen3_5_text" else [2, 1, 9, 1, 1, 18]
    logits, _ = in_chunks(model, ids, [*opening, 1, 1, 1, 1], (ids != PAD).long())
    for row, truth in zip(logits, expected, strict=True):
        close(row[-len(truth) :], truth)
    close(model(ids[:1], use_cache=False).logits[0], expected[0])
    assert not torch.allclose(expected[0], tiny_model(family)(ids[:1]).logits[0], atol=1e-2)


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_read_in_any_chunks_equals_the_reference_and_holds_what_the_plan_counts(seed):
    rng = Random(seed)
    family = rng.choice(["llama", "mistral", "gpt2", "gemma3_text"])
    overrides = {} if family == "gpt2" else {"head_dim": rng.choice([6, 8, 20])}
    if family in ("mistral", "gemma3_text"):
        overrides["sliding_window"] = rng.choice([5, 26])
    kept = [sorted(rng.sample(range(4), rng.randint(index, 4))) for index in range(2)]
    model, draw = with_reference(family, partial(random_keeps, rng), kept, **overrides)
    sizes = [rng.choice([1, 1, 1, 4, 13]) for _ in range(12)]
    ids, expected = draw(sum(sizes))
    logits, cache = in_chunks(model, ids[None], sizes, cache=transformers.DynamicCache())
    close(logits[0], expected)

    plan = plan_of(find_layers(model))
    sliding = {layer.name: layer.sliding_window for layer in plan.layers}
    assert Plan.from_record(model.config.manyheads, sliding) == plan
    for layer, held in zip(plan.layers, cache.layers, strict=True):
        # A stock layer that slides holds a view of its last input, whose storage depends on the chunks.
        if layer.is_windowed or not layer.sliding_window:
            assert held_bytes(held) == layer.cache_bytes(len(ids), number_bytes=4)


def test_a_prompt_of_many_blocks_and_the_steps_after_it_equal_the_reference(monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_QUERIES", 16)
    model, draw = with_reference()
    ids, expected = draw(70)
    close(in_chunks(model, ids[None], [66, *[1] * 4])[0][0], expected)


def test_patterns_under_eager_attention_and_hooks_are_those_of_the_same_function():
    model, draw = with_reference(backend="eager")
    ids, expected = draw(40)
    output = model(ids[None], output_attentions=True)
    close(output.logits[0], expected)
    with manyheads.capture(model, ["L0H0"]) as seen:
        close(model(ids[None]).logits[0], expected)
    close(seen["L0H0"].pattern, output.attentions[0][:, 0])
    with manyheads.capture(model, ["L0H0", "L1H3"]):
        close(in_chunks(model, ids[None], [30, 1, 9])[0][0], expected)


def test_heads_with_unequal_windows_show_hooks_only_their_own_keys():
    model, draw = with_reference(choose=lambda _: [Keep(1, (8, 8)), Keep(12, (8, 8))])
    ids, expected = draw(40)
    with manyheads.capture(model, ["L0H0"]) as whole:
        model(ids[None])
    _, cache = in_chunks(model, ids[None], [39])
    with manyheads.capture(model, ["L0H0"]) as stepping:
        close(model(ids[None, 39:], cache=cache).logits[0], expected[39:])
    assert_close(stepping["L0H0"].k, whole["L0H0"].k, atol=0.1, rtol=0)


def test_a_patched_value_is_read_as_given_in_the_far_past_too():
    model, ids = windowed(tiny_model("llama")), random_ids(1, 20)
    with manyheads.patch(model, {"L0H0": 0}, site="v"):
        without_values = model(ids).logits
    with manyheads.patch(model, {"L0H0": 0}):
        close(without_values, model(ids).logits)


def test_padding_changes_nothing_even_where_it_shifts_the_positions():
    model, draw = with_reference()
    ids, expected = draw(30)
    padded = torch.cat([torch.full((7,), PAD), ids])[None]
    first = model(padded[:, :20], attention_mask=padded[:, :20] != PAD)
    rest = model(padded[:, 20:], attention_mask=padded != PAD, cache=first.cache)
    close(torch.cat([first.logits, rest.logits], 1)[0, 7:], expected)
    close(model(padded, attention_mask=padded != PAD).logits[0, 7:], expected)
    with manyheads.capture(model, ["L0H0"]):
        close(model(padded, attention_mask=padded != PAD).logits[0, 7:], expected)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
def test_each_document_packed_into_a_row_has_its_own_first_tokens(family, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_QUERIES", 16)
    model, draw = with_reference(family)
    rows, expected = zip(*(draw(length, seed=length) for length in (30, 2, 7, 6, 5, 8, 33)), strict=True)
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    logits = model(torch.cat(rows)[None], position_ids=positions[None], use_cache=False).logits
    close(logits[0], torch.cat(expected))


def test_tokens_that_see_each_other_both_ways_still_do(monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_QUERIES", 16)
    stock = tiny_multimodal_gemma()
    ids = random_ids(1, 40)
    image = ((torch.arange(40) >= 10) & (torch.arange(40) < 30)).long()[None]
    expected = stock(ids, token_type_ids=image).logits
    assert not torch.allclose(expected, stock(ids).logits, atol=1e-3)
    model = windowed(stock, lambda _: [Keep(64), Keep(64, (2, 2))])
    close(model(ids, token_type_ids=image).logits, expected)


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}])
def test_generation_equals_that_without_a_cache(search):
    model = windowed(tiny_model("llama"))
    ids = random_ids(2, 22)
    ids[1, :5] = PAD
    settings = {"attention_mask": ids != PAD, "max_new_tokens": 12, "do_sample": False, **search}
    assert torch.equal(model.generate(ids, **settings), model.generate(ids, use_cache=False, **settings))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_assisted_decoding_takes_its_wrong_guesses_back(family):
    model, ids = windowed(tiny_model(family)), random_ids(1, 25).repeat(1, 2)
    plain = model.generate(ids, max_new_tokens=10, do_sample=False)
    assert torch.equal(model.generate(ids, max_new_tokens=10, prompt_lookup_num_tokens=20), plain)


@pytest.mark.parametrize("padding", [0, 9])
def test_a_cache_is_copied_and_cropped_so_that_a_prefix_serves_again(padding):
    model, draw = with_reference(
        choose=lambda layer: [Keep(4, (2, 3)), Keep(9, (4, 4)) if layer.index else Keep()]
    )
    (first, expected), (second, _) = draw(50), draw(50 - padding, seed=1)
    ids = left_padded([first, second])
    detour = torch.cat([ids[:, :44], random_ids(2, 16)], 1)
    with torch.inference_mode():
        _, cache = in_chunks(model, detour, [50, 9, 1], (detour != PAD).long())
    with pytest.raises(ValueError, match="cannot crop 30 tokens"):
        cache.crop(-30)
    cache.crop(-16)
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        close(model(ids[:, 44:], attention_mask=ids != PAD, cache=each).logits[0], expected[44:])
    with pytest.raises(ValueError, match="deepcopy"):
        transformers.DynamicCache(cache)


def test_gradients_pass_through_windows_and_bits(monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_QUERIES", 16)
    ids = random_ids(1, 40)

    def gradient(model, **options):
        with torch.enable_grad():
            model(ids, labels=ids, **options).loss.backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    in_blocks = gradient(windowed(tiny_model("llama")))
    close(in_blocks, gradient(windowed(tiny_model("llama", backend="eager")), output_attentions=True))
    # With many bits, the gradient is nearly the intact model's.
    fine = gradient(windowed(tiny_model("llama"), lambda _: [Keep(1, (8, 8))] * 2))
    assert torch.cosine_similarity(fine.flatten(), gradient(tiny_model("llama")).flatten(), 0) > 0.999


def test_casting_the_model_spares_the_tables():
    model = windowed(tiny_model("llama"), lambda _: [Keep(2, (8, 8))] * 2).bfloat16()
    ids = random_ids(1, 30)
    logits, expected = model(ids).logits.float(), tiny_model("llama")(ids).logits
    assert (logits - expected).abs().mean() < 0.03 * expected.abs().mean()


def test_what_would_run_the_intact_model_is_refused_by_name(tmp_path):
    model, ids = windowed(tiny_model("llama")), random_ids(1, 12)
    filled = transformers.StaticCache(model.config, max_cache_len=30)
    tiny_model("llama")(ids, cache=filled)
    with pytest.raises(ValueError, match="another model"):
        model(ids, cache=filled)
    with pytest.raises(ValueError, match="generate_batch"):
        model.generate_batch([[5, 6]])
    model.save_pretrained(tmp_path)
    # The config first: a model that got past a broken guard would be built at Llama's default size.
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        transformers.LlamaConfig.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    transformers.AttentionInterface.register("someone_elses", lambda *_, **__: pytest.fail("it was called"))
    model.set_attn_implementation("someone_elses")
    with pytest.raises(ValueError, match="someone_elses"):
        model(ids)


def test_caches_of_models_with_other_windows_do_not_mix():
    stock = tiny_model("llama")
    model, other = windowed(stock), windowed(stock, lambda _: [Keep(5), Keep(6)])
    ids = random_ids(1, 12)
    for filling, reading in ((stock, model), (model, stock), (model, other)):
        with pytest.raises(ValueError, match="windows"):
            reading(ids, cache=filling(ids).cache)


def test_a_bundled_model_pickles_and_takes_lora_with_its_default_targets():
    peft = pytest.importorskip("peft")
    model, ids = windowed(tiny_model("llama")), random_ids(1, 20)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)
    adapted = peft.get_peft_model(model, peft.LoraConfig())
    with torch.enable_grad():
        adapted(ids, labels=ids).loss.backward()
    assert model.model.layers[0].self_attn.v_proj.lora_B["default"].weight.grad.abs().max() > 0


def test_a_record_has_the_lowest_version_that_holds_its_plan():
    rounded = windowed(tiny_model("llama"), lambda layer: [Keep(), Keep(5, (3, 2) if layer.index else None)])
    record = rounded.config.manyheads
    assert record["format_version"] == 3
    assert [entry.get("bits") for entry in record["layers"].values()] == [None, [None, [3, 2]]]

    model = windowed(rounded, lambda layer: [Keep(), Keep(5 * layer.index or None)])
    record = model.config.manyheads
    assert (record["format_version"], record["sink_tokens"]) == (2, 4)
    assert [entry.get("windows") for entry in record["layers"].values()] == [None, [None, 5]]

    undone = windowed(model, lambda _: [Keep(), Keep()])
    assert type(undone) is transformers.LlamaForCausalLM
    assert undone.config.manyheads["format_version"] == 1
    assert "sink_tokens" not in undone.config.manyheads


@pytest.mark.parametrize(
    ("family", "shape", "bundled"),
    [("llama", (3, 1), False), ("gemma2", (3, 1), True), ("gpt2", (4, 1), False), ("gpt2", (4, 2), True)],
)
def test_the_format_is_known_before_the_edit(family, shape, bundled):
    model = tiny_model(family)
    layers = find_layers(model)
    assert will_be_bundled(model, layers, dict.fromkeys(layers, shape)) == bundled
