"""A windowed model against the stock model's eager attention under explicit masks."""

import copy
from functools import partial
from random import Random

import pytest
import torch
import transformers
from torch.testing import assert_close

from manyheads.edit.working_copy import working_copy
from manyheads.loading.checkpoint import LoadOptions
from manyheads.models.discovery import find_layers
from manyheads.models.weights.views import read_weights, write_weights
from manyheads.models.windows import SINK_TOKENS, layer_windows, set_windows
from manyheads.runtimes.transformers.formats import will_be_bundled

from support.tiny import DECODERS, PAD, VOCABULARY, tiny_model

pytestmark = pytest.mark.usefixtures("no_gradients")
close = partial(assert_close, atol=2e-4, rtol=1e-3)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def windowed(model, choose, kept=None):
    """`choose(layer)` gives a layer's windows, and `kept` each layer's heads."""
    with working_copy(model, None, LoadOptions(), "window", inplace=False, needs_text=False) as working:
        for layer in working.hooked.layers:
            if kept:
                write_weights(layer, read_weights(layer).keeping(kept[layer.index]))
            set_windows(layer, choose(layer))
        return working.finish({})[0]


def mixed(layer):
    return [(3, None, 7, 3)[(layer.index + head) % 4] for head in range(layer.kv_heads)]


def masked_logits(family, model, ids, **overrides):
    """The truth for one unpadded row: the stock model with `model`'s windows as masks, and its lost heads zeroed."""
    stock = tiny_model(family, backend="eager", **overrides)
    query, key = torch.arange(len(ids))[:, None], torch.arange(len(ids))

    def add_mask(hidden, _, arguments, keywords):
        mask = keywords["attention_mask"].expand(1, *hidden.shape)
        return arguments, keywords | {"attention_mask": mask.masked_fill(hidden, -1e30)}

    for whole, layer in zip(find_layers(stock), find_layers(model), strict=True):
        hidden = torch.zeros(len(whole.head_ids), len(ids), len(ids), dtype=torch.bool)
        alive = torch.zeros(len(whole.head_ids), whole.d_head)
        for head, kv_head in zip(layer.head_ids, layer.kv_of_head, strict=True):
            alive[head] = 1
            if window := layer_windows(layer)[kv_head]:
                hidden[head] = (query - key >= window) & (key >= SINK_TOKENS)
        whole.attention.register_forward_pre_hook(partial(add_mask, hidden), with_kwargs=True)
        whole.out.register_forward_pre_hook(lambda _, z, alive=alive: z[0] * alive.flatten())
    return stock(ids[None], use_cache=False).logits[0]


def random_ids(*shape):
    return torch.randint(4, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))


def in_chunks(model, ids, mask, sizes, cache=None):
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits, end = [], 0
    for size in sizes:
        new = slice(end, end + size)
        end += size
        inputs = {
            "attention_mask": mask[:, :end],
            "position_ids": positions[:, new],
            "past_key_values": cache,
        }
        output = model(ids[:, new], use_cache=True, **inputs)
        cache = output.past_key_values
        logits.append(output.logits)
    return torch.cat(logits, 1), cache


def held_bytes(cache):
    tensors = [tensor for layer in cache.layers for group in layer.groups for tensor in group.held.values()]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize(
    ("family", "backend"),
    # SDPA has no soft cap, which Gemma 2 needs.
    [(family, "eager") for family in DECODERS]
    + [(family, None) for family in DECODERS if family != "gemma2"],
)
def test_padded_rows_read_in_chunks_equal_each_row_under_masks(family, backend):
    model = windowed(tiny_model(family, backend=backend), mixed)
    ids = random_ids(3, 30)
    padding = torch.tensor([0, 5, 14])
    mask = (torch.arange(30) >= padding[:, None]).long()
    logits, _ = in_chunks(model, ids.masked_fill(mask == 0, PAD), mask, [2, 1, 9, 1, 1, 6, *[1] * 10])
    for row, start in enumerate(padding):
        close(logits[row, start:], masked_logits(family, model, ids[row, start:]))
    close(model(ids[:1], use_cache=False).logits[0], logits[0])
    assert not torch.allclose(logits[0], tiny_model(family)(ids[:1]).logits[0], atol=1e-2)


@pytest.mark.parametrize("seed", range(8))
def test_any_windows_and_chunks_after_uneven_pruning_equal_the_masks(seed):
    rng = Random(seed)
    family = rng.choice(["llama", "mistral", "gpt2", "gemma3_text"])
    kept = [sorted(rng.sample(range(4), rng.randint(index, 4))) for index in range(2)]
    model = windowed(
        tiny_model(family), lambda layer: [rng.choice([None, 1, 2, 9]) for _ in range(layer.kv_heads)], kept
    )
    sizes = [rng.choice([1, 1, 1, 4, 13]) for _ in range(12)]
    ids = random_ids(1, sum(sizes))
    logits, _ = in_chunks(model, ids, torch.ones_like(ids), sizes, transformers.DynamicCache())
    close(logits[0], masked_logits(family, model, ids[0]))


def test_a_prompt_of_many_blocks_and_the_steps_after_it_equal_the_masks():
    model = windowed(tiny_model("llama"), lambda _: [40, None])
    ids = random_ids(1, 620)
    logits, _ = in_chunks(model, ids, torch.ones_like(ids), [600, *[1] * 20])
    close(logits[0], masked_logits("llama", model, ids[0]))


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_equals_that_without_a_cache(beams):
    model = windowed(tiny_model("llama"), mixed)
    ids = random_ids(2, 12)
    ids[1, :5] = PAD
    settings = {"attention_mask": ids != PAD, "max_new_tokens": 16, "num_beams": beams, "do_sample": False}
    cached = model.generate(ids, return_dict_in_generate=True, **settings)
    assert torch.equal(cached.sequences, model.generate(ids, use_cache=False, **settings))
    assert (
        min(group.held["keys"].shape[2] for group in cached.past_key_values.layers[0].groups)
        == SINK_TOKENS + 3
    )


def test_the_cache_stops_growing_once_the_windows_are_full():
    model = windowed(tiny_model("llama"), lambda _: [4, 12])
    sizes = []
    for chunks in ([20], [150], [50, 50, 50], [20, *[1] * 30]):
        ids = random_ids(1, sum(chunks))
        sizes.append(held_bytes(in_chunks(model, ids, torch.ones_like(ids), chunks)[1]))
    # Two layers. A slot is a key and a value of 8 floats, with its column and its rank.
    assert sizes == [2 * (2 * SINK_TOKENS + 4 + 12) * (2 * 8 * 4 + 2 * 8)] * 4


def test_a_copy_of_a_prompts_cache_serves_again_in_any_mode():
    model = windowed(tiny_model("llama"), mixed)
    ids = random_ids(1, 81)
    with torch.inference_mode():
        cache = in_chunks(model, ids, torch.ones_like(ids), [79, 1])[1]
    expected = masked_logits("llama", model, ids[0])[-1]
    for each in (copy.deepcopy(cache), cache):
        close(model(ids[:, -1:], past_key_values=each).logits[0, 0], expected)


def test_gradients_pass_through_the_windows():
    ids = random_ids(1, 20)
    gradients = []
    for backend in ("sdpa", "eager"):
        model = windowed(tiny_model("llama", backend=backend), mixed)
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        gradients.append(model.model.layers[0].self_attn.k_proj.weight.grad)
    close(*gradients)
    assert gradients[0].abs().max() > 1e-2


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"cache_implementation": "static"}, "static"), ({"prompt_lookup_num_tokens": 2}, "(?i)crop|roll")],
)
def test_a_cache_feature_that_cannot_work_is_refused_by_name(settings, named):
    model = windowed(tiny_model("llama"), mixed)
    with pytest.raises((ValueError, RuntimeError), match=named):
        model.generate(random_ids(1, 6).repeat(1, 3), max_new_tokens=4, **settings)


def test_caches_of_models_with_and_without_windows_do_not_mix():
    stock = tiny_model("llama")
    model = windowed(stock, mixed)
    ids = random_ids(1, 12)
    for filling, reading in ((stock, model), (model, stock)):
        with pytest.raises(ValueError, match="windows"):
            reading(ids, past_key_values=filling(ids).past_key_values)


def test_continuous_batching_is_refused_by_name():
    with pytest.raises(ValueError, match="generate_batch"):
        windowed(tiny_model("llama"), mixed).generate_batch([[5, 6]])


def test_only_a_record_with_windows_has_the_second_version():
    model = windowed(tiny_model("llama"), lambda layer: [None, 5 * layer.index or None])
    record = model.config.manyheads
    assert (record["format_version"], record["sink_tokens"]) == (2, 4)
    assert [entry.get("windows") for entry in record["layers"].values()] == [None, [None, 5]]

    undone = windowed(model, lambda _: [None, None])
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
