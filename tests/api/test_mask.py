import pytest
import torch

import manyheads
from manyheads import ManyheadsError

from support.tiny import prose, tiny_inputs, tiny_model, tiny_tokenizer


def test_mean_ablation_gives_the_heads_mean_over_the_data():
    model, tokenizer, text = tiny_model("gpt2"), tiny_tokenizer(), prose()[0][:150]
    ids, seen = tokenizer(text, return_tensors="pt")["input_ids"], []
    model.transformer.h[1].attn.c_proj.register_forward_hook(lambda _, given, __: seen.append(given[0][0]))
    model(ids)
    expected = seen[0].clone()
    expected[:, 16:24] = expected[:, 16:24].mean(0)
    with manyheads.mask(model, "1.2", ablation="mean", tokenizer=tokenizer, data=[text]):
        model(ids)
    torch.testing.assert_close(seen[-1], expected)


def test_a_mask_holds_in_generation_and_training_and_ends_on_an_exception():
    model = tiny_model("llama")
    ids = tiny_inputs(model)["input_ids"][:1]
    intact = model(ids).logits
    with pytest.raises(RuntimeError), manyheads.mask(model, "L0H0, l1h3"):
        written = [
            model.generate(ids, max_new_tokens=6, do_sample=False, use_cache=cached)
            for cached in (True, False)
        ]
        model(ids, labels=ids).loss.backward()
        raise RuntimeError
    assert torch.equal(*written)
    gradient = model.model.layers[0].self_attn.q_proj.weight.grad
    assert not gradient[:8].any()
    assert gradient[8:].any()
    assert torch.equal(model(ids).logits, intact)


@pytest.mark.parametrize(
    ("family", "heads", "cause"),
    [("gpt2", ["L2H0"], "L0H0 to L1H3"), ("t5", ["L0H0"], "enc.L0H0 to enc.L1H3"), ("gpt2", [1.1], "string")],
)
def test_an_unknown_head_is_refused(family, heads, cause):
    with pytest.raises(ManyheadsError, match=cause), manyheads.mask(tiny_model(family), heads):
        pass
