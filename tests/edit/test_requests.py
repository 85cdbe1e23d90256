"""Shapes for a runtime, and what an edit says or refuses before its long work."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import manyheads
from manyheads import ManyheadsError
from manyheads.edit.shapes import cheapest_picks
from manyheads.edit.working_copy import working_copy
from manyheads.evaluation.scorer import Scorer
from manyheads.loading.checkpoint import LoadOptions
from manyheads.models.discovery import find_layers
from manyheads.models.layers import plan_of
from manyheads.models.weights.views import read_weights, write_weights
from manyheads.models.windows import set_keeps
from manyheads.plan import Keep

from support.fit import SMALL_FIT
from support.tiny import prose, tiny_folder, tiny_model, tiny_tokenizer

TEXT = {"tokenizer": tiny_tokenizer("llama"), "data": prose(), "tokens": 256, "context": 16}


def group_sizes(edited):
    return [[len(group) for group in layer] for layer in edited.groups]


def with_faint_heads(heads, **overrides):
    model = tiny_model("llama", **overrides)
    for layer in find_layers(model):
        weights = read_weights(layer)
        weights.W_O[[index for index, head in enumerate(layer.heads) if str(head) in heads]] *= 1e-3
        write_weights(layer, weights)
    return model


@given(st.lists(st.dictionaries(st.integers(0, 4), st.integers(0, 99), min_size=1), min_size=1, max_size=4))
def test_the_knapsack_equals_trying_every_choice(costs):
    picks = cheapest_picks([{count: (cost, count) for count, cost in layer.items()} for layer in costs])

    def cost_of(counts):
        return sum(layer[count] for layer, count in zip(costs, counts, strict=True))

    assert set(picks) == {sum(counts) for counts in product(*costs)}
    assert all(sum(counts) == total for total, counts in picks.items())
    assert all(cost_of(picks[sum(counts)]) <= cost_of(counts) for counts in product(*costs))


@pytest.mark.parametrize(
    "faint",
    [
        ["L0H1", "L0H2"],  # one of each group
        ["L1H2", "L1H3"],  # a whole group
        ["L0H0", "L1H0", "L1H1", "L1H2", "L1H3", "L0H1"],  # and a whole layer
    ],
)
def test_pruning_for_llama_cpp_finds_the_faint_heads_where_they_leave_equal_groups(faint):
    model = with_faint_heads(faint)
    edited = manyheads.prune(model, keep=8 - len(faint), for_runtime="llama.cpp", fit="quick", **TEXT)
    assert edited.removed == sorted(faint)


def test_pruning_for_llama_cpp_keeps_a_head_in_the_first_layer_and_equal_groups():
    model = with_faint_heads(["L0H0", "L0H1", "L0H2", "L0H3"])
    assert group_sizes(manyheads.prune(model, keep=4, fit="quick", **TEXT)) == [[], [2, 2]]
    edited = manyheads.prune(model, keep=5, for_runtime="llama.cpp", fit="quick", **TEXT)
    assert group_sizes(edited) == [[1], [2, 2]]


def test_pruning_for_vllm_gives_a_stock_model(capsys):
    edited = manyheads.prune(tiny_model("llama"), remove=0.4, for_runtime="vllm", fit="quick", **TEXT)
    assert (group_sizes(edited), edited.format) == ([[1, 1], [1, 1]], "stock")
    assert "removes 50%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("runtime", "sizes"), [("llama.cpp", [[1, 1, 1, 1], [4]]), ("vllm", [[2, 2], [2, 2]])]
)
def test_a_cache_budget_for_a_runtime_keeps_groups_equal(runtime, sizes):
    model = with_faint_heads(["L1H0", "L1H1", "L1H2", "L1H3"], num_key_value_heads=4)
    assert group_sizes(manyheads.share(model, cache="65%", for_runtime=runtime, fit="none", **TEXT)) == sizes


@pytest.mark.parametrize(
    ("family", "arguments", "cause"),
    [
        ("gpt2", ["prune", "--remove=25%", "--for=llama.cpp"], "leave out --for"),
        ("qwen2", ["prune", "--remove=50%", "--for=vllm"], "try share"),
        ("llama", ["prune", "--remove-heads=L0H0", "--for=llama.cpp"], "cannot load the shape"),
        ("llama", ["prune", "--keep=7", "--for=llama.cpp"], "5 and 6"),
        ("llama", ["prune", "--keep=4", "--method=gates", "--for=vllm"], "--for"),
        ("llama", ["share", "--kv-heads=1", "--for=ollama"], "--for"),
    ],
)
def test_a_shape_that_the_runtime_cannot_load_is_refused(cli, tmp_path, family, arguments, cause):
    tiny_folder(tmp_path / "model", family)
    assert cause in cli(*arguments, "model", "-o", "out").error


def test_sharing_cannot_make_an_uneven_model_loadable():
    uneven = manyheads.prune(tiny_model("llama"), remove_heads="L0H0", fit="none").model
    with pytest.raises(ManyheadsError, match="present shape"):
        manyheads.share(uneven, kv_heads=1, for_runtime="llama.cpp", **TEXT)


@pytest.mark.parametrize(
    ("verb", "family", "overrides", "keywords", "said"),
    [
        ("prune", "gemma2", {"num_attention_heads": 8}, {"keep": 12, "uniform": True}, "generate_batch"),
        ("prune", "llama", {}, {"keep": 4, "uniform": True}, None),
        ("share", "gpt2", {}, {"kv_heads": 2}, "generate_batch"),
        ("share", "gpt2", {}, {"kv_heads": 1}, None),
        ("share", "llama", {"max_position_embeddings": 2048}, {"kv_heads": 1}, "window --cache 50%"),
    ],
)
def test_a_bundled_or_badly_hurt_result_is_announced_before_the_long_work(
    monkeypatch, capsys, verb, family, overrides, keywords, said
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Scorer, "of", interrupt)
    with pytest.raises(KeyboardInterrupt):
        getattr(manyheads, verb)(tiny_model(family, **overrides), **keywords, **TEXT)
    printed = capsys.readouterr().err
    assert said in printed if said else not printed


def test_a_windowed_model_can_be_healed_but_not_pruned_or_shared():
    with working_copy(
        tiny_model("llama"), None, LoadOptions(), "test", inplace=False, needs_text=False
    ) as copy:
        set_keeps(copy.hooked.layers[0], [Keep(2), Keep()])
        windowed, _ = copy.finish({})
    with pytest.raises(ManyheadsError, match="window last"):
        manyheads.prune(windowed, remove=0.5, **TEXT)
    with pytest.raises(ManyheadsError, match="window last"):
        manyheads.share(windowed, kv_heads=1, **TEXT)
    healed = manyheads.heal(windowed, teacher=tiny_model("llama"), steps=8, **TEXT)
    assert healed.after.divergence < healed.before.divergence
    assert plan_of(find_layers(healed.model)).is_windowed


def test_autocast_changes_nothing():
    plain = manyheads.share(tiny_model("llama"), kv_heads=1, fit=SMALL_FIT, **TEXT)
    with torch.autocast("cpu", torch.bfloat16):
        cast = manyheads.share(tiny_model("llama"), kv_heads=1, fit=SMALL_FIT, **TEXT)
    torch.testing.assert_close(cast.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


def test_the_report_has_abilities_samples_a_frame_and_a_plot():
    edited = manyheads.prune(tiny_model("llama"), remove_heads="L1H2", fit="none", **TEXT | {"context": 128})
    for profile in (edited.before, edited.after):
        assert all(0 <= share <= 1 for share in (profile.needles, profile.quoting, profile.facts))
    assert [each["prompt"] for each in edited.before.samples] == [
        each["prompt"] for each in edited.after.samples
    ]
    assert "Prompt" in edited._repr_html_()
    frame = edited.to_frame()
    assert (len(frame), list(frame.index[~frame.kept])) == (8, ["L1H2"])
    assert edited.plot().axes
    assert "windows" not in edited.to_dict()
