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


def test_a_mapping_is_refused_with_advice_that_works():
    model = tiny_model("gpt2")
    inputs = tiny_inputs(model)
    with pytest.raises(ManyheadsError, match=r"use manyheads\.patch"), manyheads.mask(model, {"1.3": 1.0}):
        pass
    with manyheads.patch(model, {"1.3": 1.0}):
        scaled = model(**inputs).logits
    assert torch.equal(scaled, model(**inputs).logits)


@pytest.mark.parametrize("form", ["texts", "batch", "file"])
def test_a_mean_per_position_is_taken_over_the_prompts(form, tmp_path):
    model, tokenizer = tiny_model("llama").requires_grad_(False), tiny_tokenizer("llama")
    texts = ["It was in the", "It was of the", "It was to a"]
    batch = tokenizer(texts, return_tensors="pt")
    (tmp_path / "prompts.txt").write_text("\n".join(texts) + "\n")
    data = {"texts": texts, "batch": batch, "file": tmp_path / "prompts.txt"}[form]
    with manyheads.capture(model, "L1H2") as intact:
        model(**batch)
    with manyheads.mask(model, "L1H2", ablation="mean", per_position=True, tokenizer=tokenizer, data=data):
        with pytest.raises(ManyheadsError, match="the same special tokens"):
            model(batch.input_ids[:, 1:])
        with manyheads.capture(model, "L1H2") as masked:
            model.generate(batch.input_ids[:1], max_new_tokens=2, min_new_tokens=2, prefill_chunk_size=2)
    means = intact["L1H2"].z.mean(0)
    torch.testing.assert_close(masked["L1H2"].z[0], torch.cat([means, means[-1:]]))


def test_prompts_of_different_lengths_have_no_mean_per_position():
    options = {
        "ablation": "mean",
        "per_position": True,
        "tokenizer": tiny_tokenizer(),
        "data": ["a", "a of the"],
    }
    with (
        pytest.raises(ManyheadsError, match="of one length"),
        manyheads.mask(tiny_model("gpt2"), "L0H0", **options),
    ):
        pass
