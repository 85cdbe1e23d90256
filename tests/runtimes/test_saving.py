"""What is saved equals what was edited, and all that belongs to the source goes with it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import manyheads
from manyheads.compute import precision
from manyheads.runtimes.transformers import saving

from support.tiny import tiny_folder, tiny_inputs, tiny_model, tiny_multimodal_gemma, tiny_tokenizer

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


def sliced(model, heads="L0H1", **options):
    return manyheads.prune(model, remove_heads=heads, fit="none", context=16, **options)


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_every_file_but_the_weights_travels_through_two_edits(tmp_path):
    source = tiny_folder(tmp_path / "model", "bert", "Base")
    travelling = ["LICENSE", "preprocessor_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    staying = ["onnx/model.onnx", "onnx/config.json", "tf_model.h5", ".git/HEAD", "checkpoint-5/optimizer.pt"]
    for name in [*travelling, *staying, "README.md"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "modules.json").write_text(
        json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense")])
    )
    (tmp_path / "private.txt").write_text("not the model's")
    (source / "link.txt").symlink_to(tmp_path / "private.txt")

    first = sliced(source)
    assert "link.txt is a link" in " ".join(first.notes)
    first.save(tmp_path / "once")
    sliced(manyheads.load(tmp_path / "once"), "L1H0").save(tmp_path / "twice")
    for out in (tmp_path / "once", tmp_path / "twice"):
        assert [(out / name).read_text() for name in travelling] == travelling
        assert (out / "README.source.md").read_text() == "README.md"
        assert not names_in(out) & {*staying, "link.txt"}


def test_the_sources_tokenizer_files_do_not_overrule_a_tokenizer_that_was_given(tmp_path):
    source = tiny_folder(tmp_path / "model", "llama")
    (source / "chat_template.jinja").write_text("the source's")
    sliced(source, tokenizer=tiny_tokenizer("llama")).save(tmp_path / "out")
    assert "chat_template.jinja" not in names_in(tmp_path / "out")


def test_a_file_that_has_gone_from_the_source_does_not_cost_the_edit(tmp_path):
    source = tiny_folder(tmp_path / "model", "llama")
    (source / "LICENSE").touch()
    edited = sliced(source)
    (source / "LICENSE").unlink()
    with pytest.warns(UserWarning, match="LICENSE"):
        edited.save(tmp_path / "out")
    assert "model.safetensors" in names_in(tmp_path / "out")


def test_a_window_that_comes_back_changed_is_caught(tmp_path, monkeypatch):
    save_model = saving.save_model

    def faulty(model, tokenizer, folder):
        save_model(model, tokenizer, folder)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"sliding_window": 39}))

    monkeypatch.setattr(saving, "save_model", faulty)
    with pytest.raises(manyheads.ManyheadsError, match="other attention windows"):
        sliced(tiny_model("mistral", sliding_window=40), tokenizer=tiny_tokenizer()).save(tmp_path / "out")


def test_a_difference_that_shows_only_past_the_window_is_caught(tmp_path):
    edited = sliced(tiny_model("mistral", sliding_window=60), tokenizer=tiny_tokenizer())
    edited.model.model.norm.register_forward_hook(lambda _, __, output: output * (1 + (output.shape[1] > 60)))
    with pytest.raises(manyheads.ManyheadsError, match="other logits"):
        edited.save(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 24}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 32}),
        ("llama", {"sliding_window": 4}),
        ("llama", {"is_causal": False}),
    ],
)
def test_an_unusual_config_gives_the_masked_models_logits_after_saving(family, settings, tmp_path):
    model = tiny_model(family, **settings)
    inputs = tiny_inputs(model, length=48)
    with manyheads.mask(model, ["L0H1"]):
        expected = model(**inputs).logits
    sliced(model, tokenizer=tiny_tokenizer(family)).save(tmp_path / "out")
    torch.testing.assert_close(manyheads.load(tmp_path / "out")(**inputs).logits, expected, atol=1e-4, rtol=0)


def test_dynamic_rope_that_a_long_input_has_stretched_is_saved(tmp_path):
    model = tiny_model("llama", rope_parameters=DYNAMIC, max_position_embeddings=32)
    model(**tiny_inputs(model, length=48))
    manyheads.prune(model, remove_heads="L0H1", fit="none").save(tmp_path / "out")
    inputs = tiny_inputs(model)
    with manyheads.mask(model, ["L0H1"]):
        expected = model(**inputs).logits
    torch.testing.assert_close(manyheads.load(tmp_path / "out")(**inputs).logits, expected, atol=1e-4, rtol=0)


def test_what_transformers_keeps_in_float32_stays_so_in_a_float16_model(tmp_path):
    source = tiny_folder(tmp_path / "t5", "t5")
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float16)
    stock.save_pretrained(source)
    for index, model in enumerate((source, stock)):
        sliced(model, "enc.L0H1", dtype="fp16" if index else "auto").save(tmp_path / f"out{index}")
        for name, tensor in load_file(tmp_path / f"out{index}/model.safetensors").items():
            if "DenseReluDense" in name:
                torch.testing.assert_close(tensor, stock.get_parameter(name).detach(), atol=0, rtol=0)


def test_every_part_of_a_multimodal_config_states_the_saved_dtype(tmp_path):
    tiny_multimodal_gemma().bfloat16().save_pretrained(tmp_path / "model")
    sliced(tmp_path / "model", tokenizer=tiny_tokenizer("llama")).save(tmp_path / "out")
    fields = json.loads((tmp_path / "out/config.json").read_text())
    assert {part["dtype"] for part in (fields, fields["text_config"], fields["vision_config"])} == {
        "bfloat16"
    }


def test_slow_half_precision_products_are_taken_in_float32():
    inputs, weight = torch.full((1, 4096), 0.1).half(), torch.ones(2, 4096).half()
    with torch.profiler.profile(record_shapes=True) as profile, precision.Float32Matmul():
        product = torch.nn.functional.linear(inputs, weight)
    assert torch.equal(product, (inputs.float() @ weight.float().T).half())
    assert sum(event.name == "aten::_to_copy" for event in profile.events()) == 3
