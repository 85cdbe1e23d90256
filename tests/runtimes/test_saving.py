"""What is saved equals what was edited."""

import json
from functools import partial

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
    return manyheads.prune(model, remove_heads=heads, fit="none", context=16, tokens=16, **options)


def test_a_window_that_comes_back_changed_is_caught(tmp_path, monkeypatch):
    save_model = saving.save_model

    def faulty(model, tokenizer, folder, companions):
        save_model(model, tokenizer, folder, companions)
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


def test_a_windowed_model_generates_though_its_source_asks_for_a_static_cache(tmp_path):
    model = tiny_model("llama")
    model.generation_config.cache_implementation = "static"
    edited = manyheads.window(model, tokenizer=tiny_tokenizer("llama"), cache="60%", context=128, tokens=256)
    edited.save(tmp_path / "out")
    ids = tiny_inputs(model)["input_ids"][:1]
    written = [
        each.generate(ids, max_new_tokens=3) for each in (edited.model, manyheads.load(tmp_path / "out"))
    ]
    assert torch.equal(*written)
    assert model.generation_config.cache_implementation == "static"


def test_a_generation_config_that_transformers_would_refuse_to_save_is_kept(tmp_path):
    source = tiny_folder(tmp_path / "model", "llama")
    (source / "generation_config.json").write_text('{"top_p": 0.6, "do_sample": false}')
    edited = sliced(source)
    edited.model.generation_config.max_new_tokens = 9  # any change makes it strict
    edited.save(tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["top_p"] == 0.6


@pytest.mark.parametrize(
    "hooks", [partial(manyheads.mask, heads="L1H0"), partial(manyheads.patch, changes={"L1H0": 0.9999})]
)
def test_nothing_is_written_inside_a_mask_or_a_patch(hooks, tmp_path):
    edited = sliced(tiny_model("llama"), tokenizer=tiny_tokenizer("llama"))
    with hooks(edited.model):
        for write in (
            partial(edited.save, tmp_path / "out"),
            partial(manyheads.export, edited, tmp_path / "out.gguf", to="gguf"),
            partial(manyheads.export, edited, tmp_path / "out", to="onnx"),
            partial(sliced, edited.model, "L0H0"),
        ):
            with pytest.raises(manyheads.ManyheadsError, match=r"inside (mask|patch)"):
                write()
    assert not list(tmp_path.iterdir())
