"""Embedding models, against sentence-transformers itself."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import manyheads
from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model

from support.tiny import prose, tiny_folder, tiny_model, tiny_tokenizer

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
spearmanr = pytest.importorskip("scipy.stats").spearmanr

TEXTS = ["The train left.", "Nobody on the platform had seen the driver, and the doors stayed shut.", "Rain"]
SENTENCES = [sentence for line in prose() for sentence in line.strip().split(". ")]
close = partial(assert_close, atol=1e-4, rtol=1e-3)


def embedder(folder, mode="mean", after=(), include_prompt=True, **settings):
    transformer = modules.Transformer(str(tiny_folder(folder / "base", "bert", "Base")), max_seq_length=20)
    pooling = modules.Pooling(32, mode, include_prompt=include_prompt)
    return library.SentenceTransformer(modules=[transformer, pooling, *after], device="cpu", **settings)


def full_embedder(folder):
    torch.manual_seed(0)
    prompts = {"prompts": {"query": "Ask: ", "document": "Text: "}, "default_prompt_name": "query"}
    return embedder(
        folder, after=[modules.Dense(32, 12), modules.Normalize()], include_prompt=False, **prompts
    )


def our_embeddings(model, data=TEXTS):
    with open_model(model, None, LoadOptions()) as hooked, torch.no_grad():
        examples = read_corpus(hooked, DataOptions(data), tokens=999, context=64).examples
        return hooked.outputs(hooked.batches(examples, 9999)[0])


def their_embeddings(model):
    return torch.tensor(model.encode(TEXTS))


def rated_pairs():
    scores = np.random.default_rng(0).integers(0, 6, 40).tolist()
    rows = zip(SENTENCES[:40], SENTENCES[20:60], scores, strict=True)
    return [{"sentence1": first, "sentence2": second, "score": score} for first, second, score in rows]


@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("max", "cls")]
)
def test_each_pooling_gives_the_librarys_embeddings(mode, tmp_path):
    model = embedder(tmp_path, mode)
    close(our_embeddings(model), their_embeddings(model))


def test_prompts_dense_layers_and_older_files_are_read_from_a_folder(tmp_path):
    model = full_embedder(tmp_path)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    older = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "include_prompt": False}
    (tmp_path / "saved/1_Pooling/config.json").write_text(json.dumps(older))
    close(our_embeddings(tmp_path / "saved"), their_embeddings(model))


def test_a_pruned_embedder_loads_in_the_library_and_reports_its_cosine(tmp_path):
    model = full_embedder(tmp_path)
    prune = partial(manyheads.prune, model, remove="50%", data=SENTENCES, tokens=768)
    sliced, edited = prune(fit="none"), prune()
    assert sliced.after.similarity < edited.after.similarity < edited.before.similarity == 1
    edited.save(tmp_path / "out")
    pruned = library.SentenceTransformer(str(tmp_path / "out"), trust_remote_code=True)
    close(our_embeddings(tmp_path / "out"), their_embeddings(pruned))
    cosine = (their_embeddings(pruned) * their_embeddings(model)).sum(1).mean().item()
    assert manyheads.compare(model, edited, data=TEXTS).models[1].similarity == pytest.approx(
        cosine, abs=1e-4
    )
    healed = manyheads.heal(sliced.model, teacher=model, data=SENTENCES, steps=8)
    assert healed.after.similarity > healed.before.similarity


def test_max_drop_counts_the_cosine(tmp_path):
    edited = manyheads.prune(embedder(tmp_path), max_drop="2%", fit="quick", data=SENTENCES, tokens=768)
    assert edited.removed
    assert edited.after.similarity >= 0.98


def test_a_fit_in_place_that_fails_leaves_the_model_whole(tmp_path, monkeypatch):
    model = embedder(tmp_path)
    before = their_embeddings(model)
    monkeypatch.setattr("manyheads.edit.working_copy.WorkingCopy.round_to_stored", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        manyheads.prune(model, remove="50%", data=SENTENCES, tokens=768, inplace=True)
    assert torch.equal(their_embeddings(model), before)


def test_spearman_is_scipys_on_the_librarys_cosines(tmp_path):
    model, rows = embedder(tmp_path), rated_pairs()
    first, second = (
        model.encode([row[name] for row in rows], normalize_embeddings=True)
        for name in ("sentence1", "sentence2")
    )
    expected = spearmanr((first * second).sum(1), [row["score"] for row in rows]).statistic
    assert manyheads.compare(model, model, data=rows).models[0].spearman == pytest.approx(expected, abs=2e-3)


def test_a_cross_encoder_is_scored_and_comes_back_as_one(tmp_path):
    folder = tiny_folder(tmp_path / "base", "bert", "ForSequenceClassification", num_labels=1)
    model, rows = library.CrossEncoder(str(folder)), rated_pairs()
    pairs = [(row["sentence1"], row["sentence2"]) for row in rows]
    expected = spearmanr(model.predict(pairs), [row["score"] for row in rows]).statistic
    assert manyheads.compare(model, model, data=rows).models[0].spearman == pytest.approx(expected, abs=2e-3)
    manyheads.prune(model, remove_heads="L0H1", fit="none").save(tmp_path / "out")
    with manyheads.mask(model, ["L0H1"]):
        masked = model.predict(pairs)
    close(library.CrossEncoder(str(tmp_path / "out"), trust_remote_code=True).predict(pairs), masked)


def test_an_embedder_is_inspected_and_ranked(tmp_path):
    model = full_embedder(tmp_path)
    assert all(head.importance > 0 for head in manyheads.inspect(model, tokens=256).heads)
    assert len(manyheads.rank(model, tokens=256).heads) == 8


def test_the_graph_gives_the_librarys_embeddings(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = embedder(tmp_path, after=[modules.Dense(32, 12), modules.Normalize()])
    manyheads.export(model, tmp_path / "graph", to="onnx")
    graph = onnxruntime.InferenceSession(tmp_path / "graph/model.onnx")
    given = model.tokenizer(TEXTS, padding=True, truncation=True, return_tensors="np")
    feed = {entry.name: given[entry.name] for entry in graph.get_inputs()}
    close(torch.tensor(graph.run(["sentence_embedding"], feed)[0]), their_embeddings(model))


def test_modules_that_are_not_understood_are_named(tmp_path):
    model = embedder(tmp_path, after=[modules.Normalize(module_input_name="token_embeddings")])
    with open_model(model, None, LoadOptions()) as hooked:
        assert hooked.pooling is None
        assert "2_Normalize" in hooked.notes[0]


def test_a_language_model_that_scores_pairs_is_not_silently_taken_for_one_that_writes(tmp_path):
    folder = tiny_folder(tmp_path, "llama")
    (folder / "modules.json").write_text('[{"type": "Transformer"}, {"type": "LogitScore"}]')
    (folder / "sentence_bert_config.json").write_text('{"transformer_task": "text-generation"}')
    with open_model(folder, None, LoadOptions()) as hooked:
        assert "LogitScore" in hooked.notes[0]


def test_truncate_dim_cuts_the_embedding(tmp_path):
    model = embedder(tmp_path, after=[modules.LayerNorm(32), modules.Normalize()], truncate_dim=5)
    close(our_embeddings(model), their_embeddings(model))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_backbones_chat_template_is_applied_and_its_end_outlasts_the_cut(tmp_path, include_prompt):
    transformer = modules.Transformer(str(chat_backbone(tmp_path)), max_seq_length=28)
    pooling = modules.Pooling(32, ("mean", "lasttoken"), include_prompt=include_prompt)
    prompts = {"prompts": {"query": "Ask"}, "default_prompt_name": "query"}
    model = library.SentenceTransformer(modules=[transformer, pooling], device="cpu", **prompts)
    close(our_embeddings(model), their_embeddings(model))


def test_a_text_is_read_up_to_max_seq_length_by_default(tmp_path):
    model = embedder(tmp_path)
    model.max_seq_length = 100
    text = " ".join(SENTENCES[:20])
    with open_model(model, None, LoadOptions()) as hooked:
        [example] = read_corpus(hooked, DataOptions([text]), tokens=999, context=64).examples
    assert example.ids == model.preprocess([text])["input_ids"][0].tolist()


def test_an_embedder_whose_checkpoint_holds_a_task_head_is_an_embedder(tmp_path):
    embedder(tmp_path).save(str(tmp_path / "saved"), create_model_card=False)
    tiny_model("bert", seed=1).save_pretrained(tmp_path / "saved")
    model = library.SentenceTransformer(str(tmp_path / "saved"))
    close(our_embeddings(tmp_path / "saved"), their_embeddings(model))


def chat_backbone(folder):
    folder = tiny_folder(folder / "base", "llama", "Base")
    turns = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}. {% endfor %}So"
    tokenizer = tiny_tokenizer("llama")
    tokenizer.chat_template, tokenizer.pad_token = turns, tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return folder


def pooling_cross_encoder(backbone, outputs=1):
    torch.manual_seed(0)
    scores = modules.Dense(32, outputs, activation_function=None, module_output_name="scores")
    parts = [modules.Transformer(str(backbone), max_seq_length=40), modules.Pooling(32, "mean"), scores]
    return library.CrossEncoder(modules=parts, device="cpu")


@pytest.mark.parametrize("design", ["classifier", "pooling", "three classes", "chat"])
def test_a_cross_encoder_gives_the_librarys_scores(tmp_path, design):
    if design == "classifier":
        folder = tiny_folder(tmp_path / "base", "bert", "ForSequenceClassification", num_labels=1)
        prompts = {"prompts": {"query": "Ask: "}, "default_prompt_name": "query"}
        model = library.CrossEncoder(str(folder), max_length=24, **prompts)
    else:
        backbone = (
            chat_backbone(tmp_path) if design == "chat" else tiny_folder(tmp_path / "base", "bert", "Base")
        )
        model = pooling_cross_encoder(backbone, 3 if design == "three classes" else 1)
    pairs = [(TEXTS[2], TEXTS[0]), (TEXTS[1], SENTENCES[0])]
    rows = [{"sentence1": first, "sentence2": second} for first, second in pairs]
    expected = model.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    close(our_embeddings(model, rows), expected.reshape(2, -1))


def test_a_cross_encoder_that_pools_is_ranked_and_pruned_by_its_score(tmp_path):
    model, rows = pooling_cross_encoder(tiny_folder(tmp_path / "base", "bert", "Base")), rated_pairs()
    assert all(head.importance > 0 for head in manyheads.rank(model, data=rows, tokens=256).heads)
    edited = manyheads.prune(model, remove="75%", fit="none", data=rows, tokens=512)
    assert edited.after.divergence > 0
    edited.save(tmp_path / "out")
    pruned = library.CrossEncoder(str(tmp_path / "out"), trust_remote_code=True)
    scores = pruned.predict([(row["sentence1"], row["sentence2"]) for row in rows])
    expected = spearmanr(scores, [row["score"] for row in rows]).statistic
    assert manyheads.compare(model, edited, data=rows).models[1].spearman == pytest.approx(expected, abs=2e-3)


@pytest.mark.hub
def test_a_real_embedder_gives_the_librarys_embeddings_also_of_a_text_that_is_too_long():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, " ".join(SENTENCES[:40])]
    expected = library.SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    close(our_embeddings(name, texts), expected)
