import math

import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.analysis.importance.registry import METHODS

from support.hand_built import hand_built
from support.tiny import tiny_folder, tiny_inputs, tiny_model, tiny_tokenizer

KINDS = [
    ("gemma2", None, {}),
    ("roberta", None, {}),
    ("bart", None, {}),
    ("distilbert", "ForSequenceClassification", {}),
    ("bert", "ForSequenceClassification", {"num_labels": 1}),
    ("distilbert", "ForQuestionAnswering", {}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("model"), "gpt2")


@pytest.mark.parametrize(("family", "auto", "settings"), KINDS)
def test_every_method_ranks_every_kind_of_model_and_leaves_it_alone(family, auto, settings):
    model = tiny_model(family, auto, **settings)
    inputs = tiny_inputs(model)
    before, backend = model(**inputs)[0], model.config._attn_implementation
    for method in METHODS:
        ranking = manyheads.rank(
            model, tokenizer=tiny_tokenizer(family), method=method, tokens=64, context=16
        )
        scores = [head.importance for head in ranking.heads]
        assert all(0 < score < math.inf for score in scores), method
        assert scores == sorted(scores, reverse=method != "solo")
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert model.config._attn_implementation == backend
    assert torch.equal(model(**inputs)[0], before)


@pytest.mark.parametrize("method", ["fisher", "ablation", "michel", "lrp", "ov-norm"])
def test_only_heads_that_write_matter_and_each_time_alike(method):
    model = hand_built()
    first, *others = (
        manyheads.rank(model, tokenizer=tiny_tokenizer(), method=method, tokens=64) for _ in range(3)
    )
    assert {head.id for head in first.heads if head.importance > 0} == {"L0H0", "L1H0"}
    assert all(other.to_dict() == first.to_dict() for other in others)


def test_zeroing_differs_from_the_mean_where_a_head_carries_a_constant():
    model = tiny_model("llama", attention_bias=True)
    model.model.layers[1].self_attn.v_proj.weight.data.zero_()
    model.model.layers[1].self_attn.v_proj.bias.data.fill_(1)

    def score(method, ablation):
        ranking = manyheads.rank(
            model, tokenizer=tiny_tokenizer("llama"), method=method, ablation=ablation, tokens=64
        )
        return ranking["L1H0"].importance

    for method in ("ablation", "fisher"):
        assert score(method, "mean") < 1e-6 < 1e-3 < score(method, "zero")


@pytest.mark.parametrize("method", ["fisher", "ablation", "michel", "lrp"])
def test_half_precision_overflow_is_an_error(method):
    model = tiny_model("llama").half()
    model.model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
    with pytest.raises(ManyheadsError, match=r"not finite.*fp32"):
        manyheads.rank(model, tokenizer=tiny_tokenizer("llama"), method=method, dtype="fp16", tokens=32)


def test_only_the_weights_can_rank_a_model_without_a_task_head():
    model = tiny_model("bert", "Base")
    assert len(manyheads.rank(model, method="ov-norm").heads) == 8
    with pytest.raises(ManyheadsError, match="no task head"):
        manyheads.rank(model, tokenizer=tiny_tokenizer("bert"))


def test_a_family_outside_the_table_is_ranked_by_its_outputs_only():
    model, tokenizer = tiny_model("olmo"), tiny_tokenizer()
    assert len(manyheads.rank(model, tokenizer=tokenizer, method="ablation", tokens=32).heads) == 8
    for method in ("lrp", "ov-norm"):
        with pytest.raises(ManyheadsError, match=f"{method} reads the weights, and olmo is not"):
            manyheads.rank(model, tokenizer=tokenizer, method=method)


def test_the_command_and_the_census_agree(cli, folder):
    census = cli("inspect", folder, "--tokens", 64, "--rank", "lrp", "--rank", "solo", "--json").json
    assert set(census["writes_little"]) == {"ov_norm", "output_size"}
    for method in ("fisher", "lrp", "solo", "ov-norm"):
        ranked = cli("rank", folder, "--tokens", 64, "--method", method, "--json").json
        assert ranked["format_version"] == 1
        assert {head["id"]: head["importance"] for head in ranked["heads"]} == pytest.approx(
            {
                head["id"]: head["scores"].get(method.replace("-", "_"), head["importance"])
                for head in census["heads"]
            }
        )
    assert "L1H3" in cli("rank", folder, "--tokens", 64).out
    assert "<td>L1H3</td>" in manyheads.rank(folder, method="ov-norm")._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rank", "--method", "best"], "the methods are fisher"),
        (["inspect", "--rank", "best"], "the methods are fisher"),
        (["rank", "-o", "ranking.json"], "add --curve"),
        (["rank", "--ablation", "half"], "half"),
        (["rank", "--method", "lrp", "--ablation", "zero"], "ablates nothing"),
    ],
)
def test_bad_input_gets_one_error(cli, folder, arguments, cause):
    assert cause in cli(*arguments, folder).error
