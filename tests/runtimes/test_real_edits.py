"""Each edit and each export on real weights, from text to output, against the source's files and the runtime."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import manyheads
from manyheads.edit.pruning import pruning

from support import llama_cpp
from support.tiny import prose

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LIST = "To make tea:\n\n1. Boil 250 ml of water.\n\n2. Wait for 3 minutes.\n\n3. Pour it into a cup."
SAMPLING = {"temperature": 0.25, "top_p": 0.75, "top_k": 20}
# Too short to hold any out, which spares these tests the measuring.
CHEAP = {
    "data": ["The night train stopped twice before the border, and both times nobody got on."],
    "tokens": 32,
    "context": 32,
}


def published(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def stock_load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=True
    )


def loss(model, tokenizer):
    ids = torch.tensor([tokenizer.encode(LIST).ids])
    return model(ids, labels=ids).loss.item()


def test_a_pruned_chat_model_keeps_its_tokens_its_sampling_and_its_stops_in_llama_server(
    test_data, tmp_path, monkeypatch
):
    monkeypatch.setattr(pruning, "probe_roles", lambda *_: {})  # slow, and only for the report
    edited = manyheads.prune(
        SMOL, remove_heads="L20H0 L20H1 L20H2", fit="none", for_runtime="llama.cpp", **CHEAP
    )
    edited.model.generation_config.update(do_sample=True, **SAMPLING)
    edited.save(tmp_path / "out")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == Path(hf_hub_download(SMOL, name)).read_bytes()
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 100_000

    exported = manyheads.export(tmp_path / "out", tmp_path / "out.gguf", to="gguf")
    assert (exported.architecture, exported.warnings) == ("deci", [])
    source = published(SMOL)
    chats = [json.loads(line)["messages"] for line in (test_data / "data/chat/ultrachat.jsonl").open()]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with llama_cpp.serving(exported.path) as ask:
        for text in edited.tokenizer.apply_chat_template(chats, tokenize=False):
            assert ask("tokenize", {"content": text})["tokens"] == source.encode(text).ids
        assert llama_cpp.stops_at(ask, edited.model.generation_config.eos_token_id)
        used = ask("props")["default_generation_settings"]["params"]
        [answer] = ask("v1/chat/completions", {"messages": question, "max_tokens": 7, "top_k": 1})["choices"]
    assert {name: used[name] for name in SAMPLING} == SAMPLING
    prompt = edited.tokenizer.apply_chat_template(question, return_tensors="pt", add_generation_prompt=True)
    written = stock_load(tmp_path / "out").generate(**prompt, max_new_tokens=7, do_sample=False)
    assert answer["message"]["content"] == source.decode(written[0, prompt.input_ids.shape[1] :].tolist())
    assert "capital of France" in answer["message"]["content"]
    shutil.rmtree(tmp_path)  # pytest would keep these weights


@pytest.mark.slow
def test_a_shared_healed_and_windowed_model_each_read_text_as_their_source_does(tmp_path):
    source = published(GPT2)
    intact = loss(stock_load(GPT2), source)
    edits = [
        lambda model: manyheads.share(model, kv_heads=6, fit="none", **CHEAP),
        lambda model: manyheads.heal(model, teacher=GPT2, steps=1, **CHEAP),
        lambda model: manyheads.window(model, cache="90%", **CHEAP | {"context": 64}),
    ]
    model = GPT2
    for step, edit in enumerate(edits):
        edited = edit(model)
        model = tmp_path / str(step)
        edited.save(model)
        assert (model / "tokenizer.json").read_bytes() == Path(
            hf_hub_download(GPT2, "tokenizer.json")
        ).read_bytes()
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        assert tokenizer(LIST).input_ids == source.encode(LIST).ids
        found = loss(stock_load(model), source)
        assert found == pytest.approx(loss(edited.model, source), abs=1e-4)
        # A misplaced weight would leave it near the 10.8 nats of a guess.
        assert found < intact + 2
    shutil.rmtree(tmp_path)  # pytest would keep these weights


def test_a_pruned_embedders_graph_gives_what_encode_gives_from_the_text_on(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    texts = ["A Fine day", " ".join(prose()[:6])]
    model = library.SentenceTransformer(MINILM, device="cpu")
    assert len(model.tokenizer(texts[1]).input_ids) > model.max_seq_length
    with manyheads.mask(model, ["L5H0"]):
        expected = model.encode(texts)

    manyheads.prune(MINILM, remove_heads="L5H0", fit="none").save(tmp_path / "out")
    saved = library.SentenceTransformer(str(tmp_path / "out"), device="cpu", trust_remote_code=True)
    np.testing.assert_allclose(saved.encode(texts), expected, atol=1e-5)

    exported = manyheads.export(tmp_path / "out", tmp_path / "graph", to="onnx")
    graph = onnxruntime.InferenceSession(exported.path / "model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported.path)
    feed = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
    np.testing.assert_allclose(graph.run(["sentence_embedding"], dict(feed))[0], expected, atol=1e-5)
    assert (
        Tokenizer.from_file(str(exported.path / "tokenizer.json")).encode(texts[1]).ids
        == feed.input_ids[1].tolist()
    )
