import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.evaluation.task import Task
from manyheads.models.batch import Example
from manyheads.models.discovery import find_layers
from manyheads.models.hooks.replay import Replay, blocks_of
from manyheads.models.hooks.sites import add_hook

from support.tiny import (
    FAMILIES,
    tiny_hooked,
    tiny_inputs,
    tiny_model,
    tiny_multimodal_gemma,
    tiny_tokenizer,
)

OUTSIDE = {
    "stablelm": {"num_key_value_heads": 2},
    "albert": {"auto": "ForMaskedLM", "embedding_size": 16},
}


def patterns(model, **inputs):
    seen = []
    with (
        torch.no_grad(),
        add_hook(find_layers(model), "pattern", lambda _, pattern: seen.append(pattern)),
    ):
        model(**inputs)
    return seen


@pytest.mark.parametrize("family", OUTSIDE)
def test_a_family_outside_the_table_is_observed(family):
    model = tiny_model(family, backend="eager", **OUTSIDE[family])
    inputs = tiny_inputs(model)
    own = model(**inputs, output_attentions=True).attentions
    torch.testing.assert_close(patterns(model, **inputs), list(own), atol=1e-5, rtol=0)
    census = manyheads.inspect(
        model, tokenizer=tiny_tokenizer("bert" if family == "albert" else family), tokens=128
    )
    assert [head.id for head in census.heads] == [
        f"L{layer}H{head}" for layer in range(2) for head in range(4)
    ]
    assert all(head.importance > 0 for head in census.heads)


def test_rows_under_learned_sinks_are_not_renormalised():
    model = tiny_model("gpt_oss", num_hidden_layers=1)
    assert (patterns(model, **tiny_inputs(model))[0].sum(-1) < 0.999).all()


def test_masking_one_layer_of_shared_weights_leaves_the_other():
    model = tiny_model("albert", **OUTSIDE["albert"])
    inputs = tiny_inputs(model) | {"output_hidden_states": True}
    intact = model(**inputs).hidden_states
    with manyheads.mask(model, ["L1H0"]):
        for _ in range(2):
            masked = model(**inputs).hidden_states
            assert torch.equal(masked[1], intact[1])
            assert not torch.allclose(masked[2], intact[2])


@pytest.mark.parametrize(("family", "settings"), [("bloom", {}), ("mamba", {"state_size": 4})])
def test_a_family_without_the_attention_interface_is_refused(family, settings):
    with pytest.raises(ManyheadsError, match=f"{family} .* attention interface"):
        manyheads.inspect(tiny_model(family, **settings), tokenizer=tiny_tokenizer())


def test_the_text_side_of_a_multimodal_gemma_is_in_the_table():
    census = manyheads.inspect(tiny_multimodal_gemma(), tokenizer=tiny_tokenizer("gemma3_text"), tokens=128)
    assert len(census.heads) == 8
    assert all(head.importance > 0 for head in census.heads)


@pytest.mark.parametrize("family", ["llama", "bert", "roberta"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_pattern(family, side):
    model = tiny_model(family)
    ids = torch.tensor([[7, 80, 9, 200, 11]])
    padding, real = ((3, 0), slice(3, 8)) if side == "left" else ((0, 3), slice(0, 5))
    padded = torch.nn.functional.pad(ids, padding, value=model.config.pad_token_id)
    mask = torch.nn.functional.pad(torch.ones_like(ids), padding)
    positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if family == "bert" else {}
    for alone, among in zip(
        patterns(model, input_ids=ids),
        patterns(model, input_ids=padded, attention_mask=mask, **positions),
        strict=True,
    ):
        torch.testing.assert_close(among[:, :, real, real], alone, atol=1e-5, rtol=0)


def test_fourteen_heads_read_two_kv_heads_in_runs_of_seven():
    model = tiny_model("qwen2", hidden_size=56, num_attention_heads=14, num_key_value_heads=2)
    assert find_layers(model)[0].kv_of_head == (0,) * 7 + (1,) * 7


@pytest.mark.parametrize("family", [*FAMILIES, "lfm2", "qwen3_5_text", "mpnet"])
def test_a_replay_from_any_depth_gives_the_same_outputs(family):
    with tiny_hooked(family) as hooked:
        task = Task(hooked)
        [batch] = hooked.batches(
            task.with_targets([Example([0, 9, 70, 33, 5, 2]), Example([0, 8, 41, 2])], 0)
        )
        expected, replay = task.outputs(batch), Replay(hooked, batch)
        for block in blocks_of(hooked):
            replay = replay.advanced()
            for parameter in block.parameters():
                parameter.fill_(torch.nan)
            with replay.resumed():
                assert torch.equal(task.outputs(batch), expected)


def test_gemma_4_whose_layers_share_keys_and_values_is_observed_and_ranked():
    settings = {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "num_kv_shared_layers": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 8,
    }
    model = tiny_model("gemma4_text", backend="eager", **settings)
    inputs, text = tiny_inputs(model, 16), {"tokenizer": tiny_tokenizer("llama"), "tokens": 64}
    own = model(**inputs, output_attentions=True).attentions
    torch.testing.assert_close(patterns(model, **inputs), list(own), atol=1e-5, rtol=0)
    assert [(layer.kv_heads, layer.d_head) for layer in find_layers(model)] == [(2, 8), (2, 16)] * 2
    for result in (manyheads.inspect(model, **text), manyheads.rank(model, method="ablation", **text)):
        assert len(result.heads) == 16
        assert all(head.importance != 0 for head in result.heads)
    with pytest.raises(ManyheadsError, match="gemma4_text is not in the family table"):
        manyheads.prune(model, keep=8, **text)


def test_mpnet_is_given_back_as_it_was_after_it_is_observed():
    model = tiny_model("mpnet")
    attention = find_layers(model)[0].attention
    before = type(attention), set(vars(attention))
    assert len(patterns(model, **tiny_inputs(model))) == 2
    assert (type(attention), set(vars(attention))) == before
