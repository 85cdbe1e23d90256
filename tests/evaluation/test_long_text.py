"""Scoring at a long context: the figures of one whole pass, in a small part of its memory."""

import pytest
import torch
from torch.nn.functional import kl_div

import manyheads
from manyheads import ManyheadsError
from manyheads.data.corpus import DataOptions
from manyheads.edit.request import Request, read_text
from manyheads.evaluation import quality, reading
from manyheads.evaluation.task import Task
from manyheads.models.batch import Example

from support.tiny import prose, tiny_folder, tiny_hooked, tiny_model, tiny_tokenizer

LONG = {"max_position_embeddings": 131072}


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "granite", "lfm2", "qwen3_5_text"])
def test_reading_in_chunks_gives_the_figures_of_one_pass(family, monkeypatch):
    """Gemma 2 caps its logits and Granite scales them. The last two keep other state than keys and values."""
    for module in (quality, reading):
        monkeypatch.setattr(module, "BATCH_TOKENS", 16)
    ids = torch.randint(4, 500, (1, 50), generator=torch.Generator().manual_seed(0))
    with (
        tiny_hooked(family, backend="eager") as intact,
        tiny_hooked(family, backend="eager", seed=1) as other,
    ):
        found = quality.measure_quality(
            Task(other), quality.record_passes(Task(intact), [Example(ids[0].tolist())]), copying=False
        )
        expected, outputs = (each.model(ids, labels=ids) for each in (intact, other))
    first, second = (each.logits[0, :-1].log_softmax(-1) for each in (expected, outputs))
    divergence = kl_div(second, first, log_target=True, reduction="batchmean").item()
    assert (found.perplexity, found.divergence) == pytest.approx(
        (outputs.loss.exp().item(), divergence), rel=1e-4
    )


def test_compare_at_a_long_context_holds_no_maps_and_few_logits(monkeypatch):
    monkeypatch.setattr("manyheads.data.corpus.free_memory", lambda _: 2**27)
    monkeypatch.setattr("manyheads.compute.memory.free_memory", lambda _: 2**27)
    model, lengths = tiny_model("llama", num_hidden_layers=1, **LONG), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    text = [" ".join(prose())]
    first, _ = manyheads.compare(
        model, model, tokenizer=tiny_tokenizer("llama"), data=text, context="3k", tokens=256
    ).models
    assert first.context == first.contexts["long"] == 3072
    assert max(lengths) <= 512


def test_a_windowed_model_is_scored_at_the_context_that_it_was_made_for(cli, tmp_path):
    source, small = tiny_folder(tmp_path / "intact", "llama", num_hidden_layers=1, **LONG), tmp_path / "small"
    manyheads.window(source, cache="30%", context=400, data=prose(), tokens=400).save(small)
    first, second = cli("compare", source, small, "--tokens=128", "--json").json["models"]
    assert first["context"] == second["context"] == second["contexts"]["long"] == 400
    assert second["divergence"] > 0
    healed = manyheads.heal(small, teacher=source, steps=1, data=prose(), context=32)
    assert healed.before.context == 400


def test_too_little_text_is_said_and_a_budget_refuses_it():
    model, tokenizer = tiny_model("llama", num_hidden_layers=1, **LONG), tiny_tokenizer("llama")
    comparison = manyheads.compare(
        model, model, tokenizer=tokenizer, data=prose()[:1], context=1000, tokens=64
    )
    assert any(f"measured at {comparison.models[0].context}" in note for note in comparison.notes)
    with tiny_hooked("llama", **LONG) as hooked:
        request = Request("window", {}, DataOptions(["".join(prose())], context="32k", tokens="32k"), 0, None)
        corpus = read_text(request, hooked, long_context=32768).corpus
    assert len(corpus.held_out[0]) == pytest.approx(corpus.tokens / 4, abs=2)
    with pytest.raises(ManyheadsError, match="must measure the loss at 32,768 tokens"):
        manyheads.window(model, tokenizer=tokenizer, max_drop="1%", context="32k")
