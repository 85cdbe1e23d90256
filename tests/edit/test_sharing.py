import random
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import manyheads
from manyheads.edit.fit.optimizer import RelativeAdam
from manyheads.edit.sharing.grouping import equal_groups
from manyheads.edit.sharing.merging import Subspace
from manyheads.models.discovery import find_layers
from manyheads.models.weights.views import read_weights, write_weights

from support.fit import SMALL_FIT, slow_clock
from support.tiny import (
    DECODERS,
    ENCODER_DECODERS,
    SETTINGS,
    prose,
    tiny_folder,
    tiny_inputs,
    tiny_model,
    tiny_tokenizer,
)

SMALL = {"tokens": 768, "context": 24, "fit": SMALL_FIT}


def ungrouped(family, **overrides):
    return tiny_model(
        family,
        **({"num_key_value_heads": 4} if "num_key_value_heads" in SETTINGS[family] else {}),
        **overrides,
    )


def shared(family, model, **keywords):
    return manyheads.share(model, tokenizer=tiny_tokenizer(family), **({"data": prose()} | SMALL | keywords))


def assert_same_logits(model, other, tolerance=2e-4):
    inputs = tiny_inputs(model)
    torch.testing.assert_close(other(**inputs).logits, model(**inputs).logits, atol=tolerance, rtol=0)


def disguise(family, d_head):
    """A map that a head's keys can pass through, unseen, if its queries undo it."""
    rotary = {"gpt2": 0, "opt": 0, "t5": 0, "bart": 0, "gpt_neox": d_head // 2}.get(family, d_head)
    if family in ("qwen3", "gemma3_text"):
        return torch.eye(d_head)
    real, imaginary = (torch.rand(rotary // 2) + 0.5).diag(), torch.randn(rotary // 2).diag()
    turning = torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])
    return torch.block_diag(
        turning, torch.eye(d_head - rotary) + 0.2 * torch.randn(d_head - rotary, d_head - rotary)
    )


@pytest.mark.parametrize("family", [each for each in DECODERS + ENCODER_DECODERS if each != "gpt_bigcode"])
def test_heads_that_are_equal_up_to_a_change_of_basis_are_found_and_merge_without_loss(family, tmp_path):
    torch.manual_seed(0)
    model = ungrouped(family)
    layers = [layer for layer in find_layers(model) if layer.stack != "enc"]
    for layer in layers:
        weights = read_weights(layer)
        for source, copy in ((0, 3), (1, 2)):
            for W, b, mixing in (
                (weights.W_K, weights.b_K, disguise(family, layer.d_head)),
                (weights.W_V, weights.b_V, disguise("gpt2", layer.d_head)),
            ):
                W[copy] = W[source] @ mixing
                if b is not None:
                    b[copy] = b[source] @ mixing
        if weights.b_O is not None and weights.b_V is not None:
            weights.b_V[3] += 1
        write_weights(layer, weights)
    edited = shared(family, model, kv_heads=2, fit="none")
    assert edited.groups[-1] == [
        [str(layers[-1].heads[place]) for place in pair] for pair in ((0, 3), (1, 2))
    ]
    assert edited.format == ("stock" if "num_key_value_heads" in SETTINGS[family] else "bundled")
    edited.save(tmp_path / "out")
    reloaded = manyheads.load(tmp_path / "out", device="cpu")
    assert_same_logits(model, reloaded)
    ids = tiny_inputs(model)["input_ids"][:1]
    assert torch.equal(*(each.generate(ids, max_new_tokens=6, num_beams=2) for each in (model, reloaded)))


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "t5"])
def test_each_step_beats_the_last(family):
    # A random T5 would write one token over and over, so it is given its targets.
    pairs = [
        {"text": line[start:], "target": line[start + 60 :]} for line in prose() for start in (0, 40, 80)
    ]
    text = {"data": pairs, "tokens": 3072} if family == "t5" else {}
    steps = [{"method": "mean", "fit": "none"}, {"fit": "none"}, {}]
    mean, merged, fitted = (
        shared(family, ungrouped(family), kv_heads=1, **text, **step).after.divergence for step in steps
    )
    assert fitted < merged
    assert merged < mean or (family == "qwen3" and fitted < mean)


@pytest.mark.parametrize(
    ("auto", "overrides", "name"),
    [
        (None, {}, "GPTBigCodeForCausalLM"),
        ("ForSequenceClassification", {}, "GPTBigCodeForSequenceClassification"),
        (None, {"scale_attn_by_inverse_layer_idx": True}, "ManyheadsGPT2LMHeadModel"),
    ],
)
def test_a_gpt2_with_one_kv_head_is_a_gpt_bigcode_where_that_computes_the_same(
    auto, overrides, name, tmp_path
):
    model = tiny_model("gpt2", auto, **overrides)
    for block in model.transformer.h:
        for tensor in block.attn.c_attn.parameters():
            keys_and_values = tensor.data.unflatten(-1, (3, 4, 8))[..., 1:, :, :]
            keys_and_values.copy_(keys_and_values[..., :1, :].clone())
    manyheads.share(model, kv_heads=1, method="mean").save(tmp_path / "out")
    reloaded = manyheads.load(tmp_path / "out", device="cpu")
    assert type(reloaded).__name__ == name
    assert_same_logits(model, reloaded)


def test_the_present_count_is_the_identity():
    model = tiny_model("llama")
    torch.testing.assert_close(
        shared("llama", model, kv_heads=2).model.state_dict(), model.state_dict(), atol=0, rtol=0
    )


def test_the_mean_of_neighbours_quarters_the_cache_of_a_plain_llama():
    model = tiny_model("llama", hidden_size=64, num_attention_heads=32, num_key_value_heads=32, head_dim=2)
    small = manyheads.share(model, kv_heads=8, method="mean").model
    assert (type(small), small.config.num_key_value_heads) == (type(model), 8)
    keys = [each.model.layers[0].self_attn.k_proj.weight for each in (model, small)]
    torch.testing.assert_close(keys[1], keys[0].view(8, 4, 2, 64).mean(1).flatten(0, 1))

    def allocated(each):
        output = each.generate(
            torch.tensor([[5, 6, 7]]), min_new_tokens=4, max_new_tokens=4, return_dict_in_generate=True
        )
        return sum(
            layer.keys.numel() + layer.values.numel()
            for layer in (output.get("cache") or output.past_key_values).layers
        )

    assert 4 * allocated(small) == allocated(model)


def test_a_cache_budget_is_spent_where_it_costs_least():
    model = tiny_model("gpt2")
    model.transformer.h[1].attn.c_proj.weight.data.mul_(0.01)
    edited = shared("gpt2", model, cache="65%", fit="quick")
    assert [len(groups) for groups in edited.groups] == [4, 1]
    assert edited.after.cache_bytes_per_token <= 0.65 * edited.before.cache_bytes_per_token


def test_it_composes_with_prune_in_either_order():
    def sliced(model):
        return manyheads.prune(model, remove_heads="L0H0 L0H2 L1H1", fit="none").model

    grouped = shared("gpt_neox", tiny_model("gpt_neox"), kv_heads=2, fit="quick").model
    pruned = sliced(grouped)
    with manyheads.mask(grouped, "L0H0 L0H2 L1H1"):
        assert_same_logits(grouped, pruned, 1e-5)
    edited = shared("gpt_neox", sliced(tiny_model("gpt_neox")), kv_heads=1, fit="quick")
    assert edited.groups == [[["L0H1", "L0H3"]], [["L1H0", "L1H2", "L1H3"]]]
    with pytest.raises(manyheads.ManyheadsError, match=r"2 and 3 KV heads.*are 1; .*--cache"):
        shared("gpt_neox", sliced(tiny_model("gpt_neox")), kv_heads=2)


@pytest.mark.parametrize(
    ("family", "arguments", "cause"),
    [
        ("gpt2", ["--kv-heads", 3], "the counts that do are 1, 2, 4"),
        ("llama", ["--kv-heads", 4], "the counts that do are 1, 2"),
        ("gpt2", ["--cache", "10%"], "the least is 25.0%"),
        ("gpt2", ["--cache", "50%", "--method", "mean"], "measures nothing"),
        ("gpt2", [], "exactly one"),
        ("bert", ["--kv-heads", 2], "encoder"),
        ("t5", ["--kv-heads", 2], "--data"),
    ],
)
def test_an_impossible_request_is_refused_with_nothing_written(cli, tmp_path, family, arguments, cause):
    tiny_folder(tmp_path / "model", family)
    assert cause in cli("share", "model", "-o", "out", *arguments).error
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@given(st.integers(0, 99), st.sampled_from([0, 2, 4]))
def test_a_groups_cost_is_the_error_of_its_merge(seed, rotary):
    torch.manual_seed(seed)
    keys = torch.randn(500, 12).double() @ torch.randn(12, 12).double()
    keys = keys - keys.mean(0)
    rows, weights = torch.nn.functional.pad(keys, (0, 1), value=1), torch.rand(3).double() + 0.1
    subspace = Subspace(rows.T @ rows / 500, weights[:, None, None] * torch.eye(4), rotary=rotary)
    merge, stacked = subspace.merge([0, 2]), keys.view(500, 3, 4)[:, [0, 2]]
    estimate = torch.einsum("aij,bjk,tbk->tai", merge.decode, merge.encode, stacked)
    error = ((estimate - stacked).square().sum(-1) @ weights[[0, 2]]).mean().item() / 2
    assert subspace.cost([0, 2]) == pytest.approx(error * 1.01)  # the damping


@given(st.integers(0, 999))
def test_pairs_are_optimal_and_larger_groups_find_a_planted_answer(seed):
    rng = random.Random(seed)
    prices = {(a, b): rng.random() for a in range(6) for b in range(a + 1, 6)}
    best = min(
        sum(prices[tuple(sorted(order[i : i + 2]))] for i in (0, 2, 4)) for order in permutations(range(6))
    )
    assert sum(map(prices.get, equal_groups(6, 3, prices.get))) == pytest.approx(best)
    colours = rng.sample([0, 1, 2] * 3, 9)
    groups = equal_groups(9, 3, lambda group: sum(colours[a] != colours[b] for a in group for b in group))
    assert all(len({colours[member] for member in group}) == 1 for group in groups)


@pytest.mark.parametrize("weights", ["attention", "all"])
def test_healing_nears_the_teacher_and_resumes_to_the_same_weights(cli, tmp_path, monkeypatch, weights):
    tiny_folder(tmp_path / "model", "llama")
    (tmp_path / "text.txt").write_text("".join(prose()))
    assert cli("share", "model", "--kv-heads", 1, "--method", "mean", "-o", "small").status == 0
    command = [
        "heal",
        "small",
        "--teacher",
        "model",
        "--data",
        "text.txt",
        "--steps",
        8,
        "--context",
        32,
        "--weights",
        weights,
    ]
    result = cli(*command, "-o", "whole", "--json").json
    assert result["after"]["divergence"] < result["before"]["divergence"]

    advance = RelativeAdam.advance

    def advance_until_interrupted(optimizer):
        if optimizer.step == 5:
            raise KeyboardInterrupt
        advance(optimizer)

    with monkeypatch.context() as patch:
        slow_clock(patch)
        patch.setattr(RelativeAdam, "advance", advance_until_interrupted)
        assert cli(*command, "-o", "resumed").status == 130
    assert "Resumed" in cli(*command, "-o", "resumed").out
    small, whole, resumed = (
        load_file(tmp_path / name / "model.safetensors") for name in ("small", "whole", "resumed")
    )
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    changed = {name for name in small if not torch.equal(small[name], whole[name])}
    assert changed == {name for name in small if weights == "all" or "self_attn" in name}


def test_a_teacher_of_another_kind_is_refused():
    with pytest.raises(manyheads.ManyheadsError, match="the teacher is a masked language model"):
        manyheads.heal(
            tiny_model("gpt2"), teacher=tiny_model("bert"), tokenizer=tiny_tokenizer(), data=prose()
        )
