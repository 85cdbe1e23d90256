import pytest
import torch

from manyheads.models.discovery import find_layers
from manyheads.models.hooks.sites import add_hook, recording

from support.tiny import tiny_inputs, tiny_model

PROJECTIONS = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "pattern": "v_proj", "z": "o_proj"}


@pytest.mark.parametrize("site", PROJECTIONS)
def test_doubling_a_site_equals_doubling_the_weights_behind_it(site):
    model = tiny_model("llama")
    inputs, layer = tiny_inputs(model), find_layers(model)[1]
    intact = model(**inputs).logits
    with add_hook([layer], site, lambda _, tensor: 2 * tensor):
        hooked = model(**inputs).logits
    assert torch.equal(model(**inputs).logits, intact)
    layer.attention.get_submodule(PROJECTIONS[site]).weight.data *= 2
    torch.testing.assert_close(hooked, model(**inputs).logits, atol=1e-5, rtol=0)
    assert not torch.allclose(hooked, intact, atol=1e-3)


@pytest.mark.parametrize("site", PROJECTIONS)
def test_writing_one_head_changes_no_other_even_in_its_group(site):
    model = tiny_model("llama")
    inputs, layer = tiny_inputs(model), find_layers(model)[1]
    with recording([layer], "z") as intact:
        model(**inputs)
    head_axis = 1 if site == "pattern" else 2
    with (
        add_hook([layer], site, lambda _, tensor: tensor.index_fill(head_axis, torch.tensor([2]), 0)),
        recording([layer], "z") as changed,
    ):
        model(**inputs)
    differs = (changed[layer] - intact[layer]).abs().amax((0, 1, 3)) > 1e-5
    assert differs.tolist() == [False, False, True, False]
