"""A verb gives the same result whatever its caller has set, and whatever other threads do."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import transformers

import manyheads
from manyheads.compute.isolation import exclusive

from support.fit import SMALL_FIT
from support.tiny import prose, tiny_folder, tiny_model, tiny_tokenizer

TEXT = {"tokenizer": tiny_tokenizer("llama"), "data": prose(), "tokens": 128, "context": 16}
PROMPTS = [{"prompt": "It was in the", "answer": " a", "wrong": " the", "corrupt": "It was of the"}]
VERBS = {
    "inspect": lambda model: manyheads.inspect(model, **TEXT),
    "rank": lambda model: manyheads.rank(model, curve=True, **TEXT),
    "circuits": lambda model: manyheads.circuits(model, **TEXT),
    "trace": lambda model: manyheads.trace(model, tokenizer=TEXT["tokenizer"], prompts=PROMPTS),
    "prune": lambda model: manyheads.prune(model, keep=6, fit=SMALL_FIT, **TEXT),
    "share": lambda model: manyheads.share(model, kv_heads=1, fit=SMALL_FIT, **TEXT),
}


@contextmanager
def unusual_settings():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            yield
            assert torch.is_autocast_enabled("cpu")
            assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("verb", VERBS)
def test_autocast_and_the_default_dtype_change_no_result(verb, tmp_path):
    model = tiny_model("llama")
    with unusual_settings():
        result = VERBS[verb](model)
        found = result.to_dict()
        if isinstance(result, manyheads.Edited):
            result.save(tmp_path / "out")
    assert found == VERBS[verb](model).to_dict()


def test_loading_in_threads_leaves_the_process_as_it_was(tmp_path):
    def state():
        logging = transformers.logging
        functions = transformers.PreTrainedModel.tie_weights, torch.nn.init.normal_
        return (
            functions,
            torch.get_default_dtype(),
            logging.get_verbosity(),
            logging.is_progress_bar_enabled(),
        )

    folder, before = tiny_folder(tmp_path, "gpt2", num_hidden_layers=8), state()
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: manyheads.load(folder, dtype="bf16"), range(12)))
    assert state() == before
    assert all(model.lm_head.weight is model.transformer.wte.weight for model in models)


def test_verbs_on_one_model_take_turns_and_give_it_back_as_it_was():
    model = tiny_model("llama").bfloat16().train()
    expected = VERBS["rank"](model).to_dict()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: VERBS["rank"](model).to_dict(), range(3))) == [expected] * 3
    assert (model.dtype, model.training, model.config._attn_implementation) == (torch.bfloat16, True, "sdpa")
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_threads_that_want_each_others_model_do_not_wait_for_ever():
    models, both_hold_one = [tiny_model("gpt2"), tiny_model("gpt2")], threading.Barrier(2)

    def take_both(first, second):
        with exclusive(first):
            both_hold_one.wait(10)
            with pytest.raises(manyheads.ManyheadsError, match="another thread"), exclusive(second):
                pass
            both_hold_one.wait(10)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(take_both, models, models[::-1]))
