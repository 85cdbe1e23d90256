"""ONNX graphs of tiny models, in the real ONNX Runtime."""

import runpy
import shlex
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch.nn.functional import normalize

import manyheads
from manyheads import ManyheadsError
from manyheads.models.pooling import Pooling

from support.tiny import prose, tiny_folder, tiny_model, tiny_tokenizer
from support.tiny_media import media_data, media_model, media_processor


def exported_session(model, tokenizer, folder):
    exported = manyheads.export(model, folder / "out", to="onnx", tokenizer=tokenizer)
    assert exported.checked < 1e-4
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return exported, onnxruntime.InferenceSession(exported.path / "model.onnx", options)


def run_printed_line(exported, monkeypatch):
    _, _, code, *arguments = shlex.split(exported.command)
    script = exported.path.parent / "line.py"
    script.write_text(code)
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    runpy.run_path(str(script))


def printed_numbers(exported, monkeypatch, capsys):
    capsys.readouterr()
    run_printed_line(exported, monkeypatch)
    return [float(number) for number in capsys.readouterr().out.strip("[]\n").split()]


def test_a_pruned_classifier_takes_padded_pairs_of_any_size(tmp_path, monkeypatch, capsys):
    tokenizer = tiny_tokenizer("bert")
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    intact = tiny_model("bert", "ForSequenceClassification")
    model = manyheads.prune(intact, remove_heads="L0H0,L0H1,L0H2,L0H3,L1H2", fit="none").model
    exported, session = exported_session(model, tokenizer, tmp_path)
    assert [output.name for output in session.get_outputs()] == ["logits"]
    for rows in (1, 5):
        texts = [text[: 20 + 30 * row] for row, text in enumerate(prose()[:rows])]
        batch = tokenizer(texts, ["Is it so?"] * rows, padding=True, return_tensors="pt")
        [found] = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})
        torch.testing.assert_close(torch.tensor(found), model(**batch).logits, atol=1e-4, rtol=0)
    assert b"manyheads/models" not in (exported.path / "model.onnx").read_bytes()
    run_printed_line(exported, monkeypatch)
    assert capsys.readouterr().out.startswith("[[")


@pytest.mark.parametrize(
    ("family", "name", "answer"),
    [
        ("vit", "logits", lambda output: output.logits),
        ("dinov2", "image_embedding", lambda output: output.pooler_output),
        ("clip_vision_model", "image_embedding", lambda output: normalize(output.image_embeds)),
    ],
)
def test_a_pruned_vision_model_takes_any_number_of_images(
    family, name, answer, tmp_path, monkeypatch, capsys
):
    processor = media_processor(family)
    gone = "L0H0,L0H1,L0H2,L0H3,L1H2"
    model = manyheads.prune(media_model(family), tokenizer=processor, remove_heads=gone, fit="none").model
    exported, session = exported_session(model, processor, tmp_path)
    for count in (1, 5):
        pixels = processor(images=media_data(family, count), return_tensors="pt").pixel_values
        [found] = session.run([name], {"pixel_values": pixels.numpy()})
        torch.testing.assert_close(torch.tensor(found), answer(model(pixel_values=pixels)), atol=1e-4, rtol=0)
    run_printed_line(exported, monkeypatch)
    assert capsys.readouterr().out.startswith("[[")


def test_an_embedding_model_gives_its_last_hidden_state(tmp_path):
    model, tokenizer = tiny_model("distilbert", "Base", num_hidden_layers=1), tiny_tokenizer("distilbert")
    _, session = exported_session(model, tokenizer, tmp_path)
    batch = tokenizer(["One text"], return_tensors="pt")
    [found] = session.run(["last_hidden_state"], {name: tensor.numpy() for name, tensor in batch.items()})
    torch.testing.assert_close(torch.tensor(found), model(**batch).last_hidden_state, atol=1e-4, rtol=0)


def test_a_pruned_decoder_generates_through_its_cache_with_left_padding(tmp_path, monkeypatch, capsys):
    model = manyheads.prune(tiny_model("mistral"), remove_heads="L0H0,L1H0,L1H1,L1H2,L1H3", fit="none").model
    exported, session = exported_session(model, tiny_tokenizer("mistral"), tmp_path)
    ids = np.array([[1, 1, 1, 7, 8], [9, 10, 11, 12, 13], [1, 20, 21, 22, 23]])
    mask = (ids != 1).astype(np.int64)
    expected = model.generate(
        torch.tensor(ids), attention_mask=torch.tensor(mask), max_new_tokens=8, do_sample=False
    )

    past = session.get_inputs()[2:]
    assert (past[0].name, past[0].shape) == ("past_key_values.0.key", ["batch", 2, "past", 8])
    cache = [np.zeros((3, entry.shape[1], 0, entry.shape[3]), np.float32) for entry in past]
    for column in expected.T[5:]:
        feed = {entry.name: tensor for entry, tensor in zip(past, cache, strict=True)}
        logits, *cache = session.run(None, feed | {"input_ids": ids, "attention_mask": mask})
        ids = logits[:, -1:].argmax(-1)
        mask = np.concatenate([mask, np.ones_like(ids)], 1)
        assert ids[:, 0].tolist() == column.tolist()
    run_printed_line(exported, monkeypatch)
    assert capsys.readouterr().out.startswith("[[[")


@pytest.mark.parametrize(
    ("family", "auto", "named"),
    [("t5", None, "encoder-decoder"), ("bert", "ForMultipleChoice", "multiple-choice")],
)
def test_what_one_graph_cannot_hold_is_refused_by_name(family, auto, named, tmp_path):
    with pytest.raises(ManyheadsError, match=named):
        manyheads.export(
            tiny_model(family, auto), tmp_path / "out", to="onnx", tokenizer=tiny_tokenizer(family)
        )
    assert not list(tmp_path.iterdir())


def sentence_model(folder, cross=False, **transformer_settings):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    base = tiny_folder(folder / "base", "bert", "Base", num_hidden_layers=1)
    if "modality_config" in transformer_settings:
        (base / "chat_template.jinja").write_text(
            "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
        )
    transformer = modules.Transformer(str(base), max_seq_length=24, **transformer_settings)
    if cross:
        scores = modules.Dense(32, 1, module_output_name="scores")
        return library.CrossEncoder(modules=[transformer, modules.Pooling(32), scores], device="cpu")
    return library.SentenceTransformer(
        modules=[transformer, modules.Pooling(32, include_prompt=False), modules.Dense(32, 12)],
        prompts={"query": "Ask: ", "document": "Here is a text: "},
        default_prompt_name="query",
        truncate_dim=8,
        device="cpu",
    )


def test_an_embedders_settings_all_reach_the_graph_or_its_tokenizer(tmp_path, monkeypatch, capsys):
    model = sentence_model(tmp_path, do_lower_case=True)
    exported, session = exported_session(model, None, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported.path)
    texts = ["The Train", prose()[0]]
    for name, prompt in model.prompts.items():
        feed = dict(
            tokenizer([prompt + text for text in texts], padding=True, truncation=True, return_tensors="np")
        )
        if name != model.default_prompt_name:
            feed["prompt_length"] = np.array([len(tokenizer(prompt).input_ids) - 1])
        np.testing.assert_allclose(
            session.run(None, feed)[0], model.encode(texts, prompt_name=name), atol=1e-4
        )
    assert "prompt_length" in " ".join(exported.notes)
    np.testing.assert_allclose(
        printed_numbers(exported, monkeypatch, capsys), model.encode("A fine day"), atol=1e-4
    )


def test_the_printed_line_sends_an_embedders_text_through_its_chat_template(tmp_path, monkeypatch, capsys):
    reading = {"method": "forward", "method_output_name": "last_hidden_state"}
    modalities = {"text": reading, "message": reading | {"format": "flat"}}
    model = sentence_model(tmp_path, modality_config=modalities, module_output_name="token_embeddings")
    exported, _ = exported_session(model, None, tmp_path)
    np.testing.assert_allclose(
        printed_numbers(exported, monkeypatch, capsys), model.encode("A fine day"), atol=1e-4
    )


def test_a_cross_encoders_graph_gives_its_scores(tmp_path, monkeypatch, capsys):
    model = sentence_model(tmp_path, cross=True)
    exported, _ = exported_session(model, None, tmp_path)
    expected = model.predict([("A fine day", "A fine day")], activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(printed_numbers(exported, monkeypatch, capsys), expected, atol=1e-4)


def test_a_graph_that_differs_from_encode_is_refused(tmp_path, monkeypatch):
    model = sentence_model(tmp_path)
    monkeypatch.setattr(Pooling, "embed", lambda self, hidden, *_: hidden[:, 0, :8])
    with pytest.raises(ManyheadsError, match="nothing was written"):
        manyheads.export(model, tmp_path / "out", to="onnx")
