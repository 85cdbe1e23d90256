import copy

import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.models.weights.views import read_weights, write_weights

from support.explained import reading, word_tokenizer
from support.hand_built import hand_built
from support.tiny import prose, tiny_folder, tiny_model, tiny_tokenizer
from support.tiny_media import media_data, media_model, media_processor

TEXT = prose()[0][:100]


def changes(first, other):
    tokenizer = tiny_tokenizer(first.config.model_type)
    comparison = manyheads.compare(first, other, tokenizer=tokenizer, data=[TEXT], tokens=128, heads=True)
    return {head.id: head for head in comparison.heads}


def test_changes_equal_those_of_the_models_own_patterns_and_multiplied_out_maps():
    first = tiny_model("llama", backend="eager")
    other = copy.deepcopy(first)
    attention = other.model.layers[1].self_attn
    attention.q_proj.weight.data[8:16] *= -1
    attention.o_proj.weight.data[:, 16:24] *= 0.5
    found = changes(first, other)

    ids = tiny_tokenizer("llama")(TEXT, return_tensors="pt")["input_ids"]
    before, after = (model(ids, output_attentions=True).attentions[1][0, 1] for model in (first, other))
    assert next(iter(found)) == "L1H1"
    assert found["L1H1"].pattern_change == pytest.approx(
        (before - after).abs().sum(-1).mean().item() / 2, abs=1e-5
    )
    expected = dict.fromkeys(found, (0, 0)) | {"L1H1": (2, 0), "L1H2": (0, 0.5)}
    for name, head in found.items():
        assert (head.qk_change, head.ov_change) == pytest.approx(expected[name], abs=1e-5)


def test_a_turned_basis_is_no_change_and_a_pruned_layer_keeps_its_ids():
    first = tiny_model("gpt2")
    other = copy.deepcopy(first)
    with reading(other) as tokenizing:
        last = tokenizing.hooked.layers[-1]
        weights = read_weights(last)
        turn = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0))).Q
        weights.W_V[:], weights.W_O[:] = weights.W_V @ turn, turn.T @ weights.W_O
        write_weights(last, weights)
    other = manyheads.prune(
        other, tokenizer=tiny_tokenizer(), remove_heads="L1H1", fit="none", data=[TEXT] * 4
    ).model
    *kept, gone = changes(first, other).values()
    assert (gone.id, gone.status, gone.pattern_change, gone.ov_change) == ("L1H1", "removed", None, None)
    assert max(max(head.qk_change, head.ov_change, head.pattern_change) for head in kept) < 1e-4


def test_a_head_loses_its_role_when_only_the_head_below_it_changes():
    other = hand_built()
    other.transformer.h[0].attn.c_proj.weight.data[:64] = 0
    found = changes(hand_built(), other)
    reader = found["L1H0"]
    assert "induction" in set(reader.roles_before) - set(reader.roles_after)
    before, after = reader.role_scores["induction"]
    assert before > 0.95 > 0.1 > after
    assert reader.qk_change == pytest.approx(0, abs=1e-6)
    assert found["L0H0"].ov_change == pytest.approx(1)


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_other_kinds_of_model_compare(family):
    found = changes(tiny_model(family), tiny_model(family, seed=1))
    assert all(head.pattern_change > 0 and 1 < head.ov_change < 2 for head in found.values())


def test_image_models_compare_without_roles():
    model = media_model("vit")
    settings = {"tokenizer": media_processor("vit"), "data": media_data("vit", 2), "heads": True}
    comparison = manyheads.compare(model, model, **settings)
    assert {(head.pattern_change, head.ov_change) for head in comparison.heads} == {(0, 0)}
    assert "only on text" in comparison.notes[-1]


def test_the_command_names_the_heads_and_refuses_another_vocabulary(cli):
    tiny_folder("one", "llama")
    tiny_folder("wider", "llama", hidden_size=64, num_hidden_layers=1)
    printed = " ".join(cli("compare", "one", "wider", "--tokens", 64, "--heads").out.split())
    assert "4 heads in common with the first model, and 4 of them changed. Removed: L1H0," in printed
    assert "their weights do not compare" in printed
    word_tokenizer().save_pretrained("wider")
    with pytest.raises(ManyheadsError, match="same tokens"):
        manyheads.compare("one", "wider", tokens=64, heads=True)
