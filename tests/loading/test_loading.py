import io
import json

import huggingface_hub
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

import manyheads
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model
from manyheads.models.discovery import find_layers

from support.tiny import prose, tiny_folder, tiny_inputs, tiny_model, tiny_tokenizer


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


def test_an_analysis_computes_in_float32_on_an_accelerator_too(monkeypatch):
    """The meta device stands in for one."""
    model = tiny_model("llama").bfloat16()
    monkeypatch.setattr(type(model), "device", torch.device("meta"))
    for options, dtype in (({}, torch.float32), ({"full_precision": False}, torch.bfloat16)):
        with open_model(model, tiny_tokenizer("llama"), LoadOptions(), **options):
            assert model.dtype == dtype


@pytest.mark.parametrize("family", ["gemma2", "vaultgemma"])
def test_a_soft_cap_on_the_scores_is_applied_also_after_an_edit(tmp_path, family):
    shape = {"num_key_value_heads": 2, "head_dim": 8}
    capped = tiny_model(family, backend="eager", attn_logit_softcapping=0.5, **shape)
    capped.save_pretrained(tmp_path / "source")
    inputs = tiny_inputs(capped)
    torch.testing.assert_close(manyheads.load(tmp_path / "source")(**inputs).logits, capped(**inputs).logits)
    if family == "gemma2":
        sliced(tmp_path / "source").save(tmp_path / "out")
        with manyheads.mask(capped, ["L0H1"]):
            expected = capped(**inputs).logits
        torch.testing.assert_close(
            manyheads.load(tmp_path / "out")(**inputs).logits, expected, atol=1e-4, rtol=0
        )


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
    error = cli("inspect", folder).error
    assert "holds more than tensors" in error
    assert "\x1b" not in error
    assert "download" not in error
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


def sliced(model, **options):
    return manyheads.prune(model, remove_heads="L0H1", fit="none", context=16, **options)


@pytest.mark.parametrize("name", ["v_head.summary.weight", "model.layers.0.self_attn.sinks"])
def test_tensors_that_the_class_does_not_use_are_named(cli, folder, name):
    tensors = load_file(folder / "model.safetensors") | {name: torch.ones(4)}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)  # as old checkpoints have
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.warns(UserWarning, match=f"does not use: {name}. They"):
        manyheads.load(folder)
    assert name in " ".join(sliced(folder).notes)
    assert name in " ".join(cli("rank", folder, "--tokens", 64, "--json").json["notes"])


def test_tensors_that_the_class_drops_without_a_report_are_named(tmp_path):
    folder = tiny_folder(tmp_path, "t5")
    name = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    save_file(load_file(folder / "model.safetensors") | {name: torch.ones(4)}, folder / "model.safetensors")
    with pytest.warns(UserWarning, match=name):
        manyheads.load(folder)


@pytest.mark.parametrize("layout", ["whole", "sharded", "pickled"])
def test_a_config_without_a_dtype_keeps_the_dtype_of_the_weights(tmp_path, layout):
    model, source = tiny_model("llama").bfloat16(), tmp_path / "model"
    model.save_pretrained(source, max_shard_size="30KB" if layout == "sharded" else "1GB")
    if layout == "pickled":
        (source / "model.safetensors").unlink()
        torch.save(model.state_dict(), source / "pytorch_model.bin")
    edit_config(source, dtype=None)
    sliced(source).save(tmp_path / "out")
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {
        torch.bfloat16
    }


def test_an_edit_in_a_narrower_dtype_says_that_it_rounds(folder):
    assert "rounded" in " ".join(sliced(folder, dtype="bf16").notes)
    assert "rounded" not in " ".join(sliced(folder).notes)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decoder_whose_config_is_not_causal_is_read_in_both_directions(family):
    model = tiny_model(family, is_causal=False)
    assert not any(layer.causal for layer in find_layers(model))
    census = manyheads.inspect(model, tokenizer=tiny_tokenizer(family), tokens=64)
    assert "both directions" in " ".join(census.notes)
    assert census.heads[0].scores["next_token"] > 0


def test_a_sentencepiece_model_alone_is_a_tokenizer(cli, tmp_path):
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose()), model_writer=pieces, vocab_size=300, model_type="bpe", minloglevel=2
    )
    tiny_model("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "model/tokenizer.model").write_bytes(pieces.getvalue())
    assert len(cli("rank", "model", "--tokens", 64, "--json").json["heads"]) == 8


def test_a_clone_without_git_lfs_and_a_folder_without_weights_are_explained(cli, folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    assert "git lfs pull" in cli("inspect", folder).error
    (folder / "model.safetensors").rename(folder / "model.onnx")
    assert "give the PyTorch checkpoint" in cli("inspect", folder).error


def test_a_revision_is_refused_where_there_is_no_hub_model_to_take_it(folder):
    for model in (folder, tiny_model("llama")):
        with pytest.raises(manyheads.ManyheadsError, match="revision"):
            manyheads.rank(model, revision="step1000")
    options = LoadOptions(revision="step1000")
    assert [each.revision for each in options.among([folder, "owner/name"])] == [None, "step1000"]
    assert options.among([folder, folder]) == [options, options]


def test_an_embedding_model_that_names_a_head_it_lacks_is_not_saved_with_a_random_one(tmp_path):
    folder = tiny_folder(tmp_path / "model", "mpnet", "Base")
    edit_config(folder, architectures=["MPNetForMaskedLM"])
    assert "untrained" in " ".join(sliced(folder).notes)
    (folder / "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Transformer"}]')
    sliced(folder).save(tmp_path / "out")
    assert (
        load_file(tmp_path / "out/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    )


def test_a_revision_and_a_subfolder_pick_the_hubs_weights_and_files_also_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--owner--name"
    for seed, revision in enumerate(["main", "step5"]):
        commit = str(seed) * 40
        folder = tiny_folder(repository / "snapshots" / commit / "text", "llama", seed=seed)
        (folder / "LICENSE").write_text(revision)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)

    first = sliced("owner/name/text", revision="step5")
    assert torch.equal(first.model.lm_head.weight, tiny_model("llama", seed=1).lm_head.weight)
    manyheads.prune(first.model, remove_heads="L1H1", fit="none", context=16).save(tmp_path / "out")
    assert (tmp_path / "out/LICENSE").read_text() == "step5"
    assert json.loads((tmp_path / "out/config.json").read_text())["manyheads"]["revision"] == "step5"


def test_a_model_that_was_made_in_inference_mode_is_refused_by_name():
    config = tiny_model("llama").config
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(manyheads.ManyheadsError, match="inference_mode"):
        manyheads.rank(model, tokenizer=tiny_tokenizer("llama"), tokens=64)
