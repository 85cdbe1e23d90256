import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import manyheads

from support.tiny import tiny_folder, tiny_model, tiny_tokenizer


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    return tiny_folder(tmp_path / "model", "llama")


def test_a_half_precision_checkpoint_computes_in_float32_on_a_cpu(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    assert manyheads.load(tmp_path, device="cpu").dtype == torch.float32
    assert manyheads.load(tmp_path, dtype="bf16").dtype == torch.bfloat16


def test_a_truncated_file_is_an_error(cli, folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "cannot load the weights" in cli("inspect", folder).error


def test_a_missing_shard_is_an_error(cli, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "sharded", max_shard_size="60KB")
    shard = sorted((tmp_path / "sharded").glob("model-*"))[-1]
    shard.unlink()
    assert shard.name in cli("inspect", "sharded").error


def test_a_missing_tensor_is_an_error(cli, folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert "layers.1.self_attn.k_proj" in cli("inspect", folder).error


def test_a_wrong_shape_is_an_error(cli, folder):
    edit_config(folder, num_key_value_heads=4)
    assert "(16, 32), and its config.json asks for (32, 32)" in cli("inspect", folder).error


def test_missing_tokenizer_files_are_an_error(cli, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "bare")
    assert "tokenizer" in cli("inspect", "bare").error


def test_a_checkpoints_code_does_not_run_without_trust(cli, folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    assert "--trust-remote-code" in cli("inspect", folder).error
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_holds_more_than_weights_is_not_unpickled(cli, folder, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"extra": Marker()}, folder / "pytorch_model.bin")
    assert "cannot load the weights" in cli("inspect", folder).error
    assert not (tmp_path / "ran").exists()


def test_a_model_too_large_for_memory_is_refused_before_loading(cli, folder):
    edit_config(folder, vocab_size=10**12)
    assert "--dtype bf16" in cli("inspect", folder).error


@pytest.mark.parametrize(
    ("flag", "value"), [("--device", "cuda:99"), ("--device", "abacus"), ("--dtype", "int3")]
)
def test_an_unknown_device_or_dtype_is_named(cli, folder, flag, value):
    assert value in cli("inspect", folder, flag, value).error


def test_a_base_encoder_saved_as_a_classifier_gets_roles_and_no_importance(cli, tmp_path):
    folder = tiny_folder(tmp_path / "base", "bert", "Base")
    edit_config(folder, architectures=["BertForSequenceClassification"])
    result = cli("inspect", folder, "--tokens", 128, "--json").json
    assert all(head["importance"] is None and "induction" in head["scores"] for head in result["heads"])
    assert "untrained" in result["notes"][0]


def test_a_base_encoder_opened_as_a_classifier_is_unscored_until_it_is_trained(tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_folder(tmp_path, "bert"))
    census = manyheads.inspect(model, tokens=128)
    assert census.heads[0].importance is None
    assert "untrained" in census.notes[0]

    model(**tiny_tokenizer("bert")("a film", return_tensors="pt"), labels=torch.tensor([1])).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert manyheads.inspect(model, tokens=128).heads[0].importance > 0
