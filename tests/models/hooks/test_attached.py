import copy
import pickle

import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.models.hooks.attached import open_contexts, require_unhooked

from support.tiny import tiny_inputs, tiny_model


def layout(model):
    return [
        (type(module), sorted(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for module in model.modules()
    ]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("family", ["llama", "mpnet"])
def test_a_copy_made_inside_the_contexts_is_the_plain_model(family, copied):
    model = tiny_model(family).requires_grad_(False)
    inputs = tiny_inputs(model)
    intact, before = model(**inputs).logits, layout(model)
    with (
        manyheads.patch(model, {"L0H0": lambda q: -q, "MLP0": 0, "L1": 2}, "q_unrotated"),
        manyheads.mask(model, "L1H1"),
        manyheads.capture(model, "L0H1", ["pattern", "output"]) as seen,
    ):
        twin = copied(model)
        assert torch.equal(twin(**inputs).logits, intact)
        assert not hasattr(seen["L0H1"], "pattern")
        assert not torch.allclose(model(**inputs).logits, intact)
    assert layout(twin) == layout(model) == before
    assert all(vars(module).get("config", twin.config) is twin.config for module in twin.modules())


def test_contexts_may_end_in_any_order():
    model = tiny_model("llama")
    before = layout(model)
    contexts = [manyheads.capture(model, "L0H0"), manyheads.patch(model, {"L0H0": 0}, "q")]
    for context in contexts:
        context.__enter__()
    for context in contexts:
        context.__exit__(None, None, None)
    assert layout(model) == before


def test_a_model_is_known_to_be_hooked_and_saving_it_warns(tmp_path):
    model = tiny_model("gpt2")
    with manyheads.capture(model.base_model, "L0H0"):
        require_unhooked(model, "export", changes_only=True)
        with manyheads.mask(model, "L0H0"):
            with pytest.raises(ManyheadsError, match="export cannot work inside capture or mask"):
                require_unhooked(model, "export")
            with pytest.warns(UserWarning, match="without your mask"):
                model.save_pretrained(tmp_path)
    assert not open_contexts(model)
