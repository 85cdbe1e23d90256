"""What an edited checkpoint takes over from its source, and what it must not."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers

import manyheads
from manyheads.runtimes.transformers.record_names import public_name

from support.tiny import tiny_folder, tiny_model, tiny_tokenizer
from support.tiny_media import media_model, media_processor

LIST = "Steps:\n\n1. Boil 250 ml.\n\n2. Stir."
TOO_SHORT_TO_SCORE = ["The ferry left."]  # which spares these tests the measuring
EVERY_LAYER = "L0H0 L0H2 L1H0 L1H2"  # a stock config can hold what is left


def sliced(model, heads="L0H1", **options):
    return manyheads.prune(model, remove_heads=heads, fit="none", data=TOO_SHORT_TO_SCORE, **options)


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def rewrite(path, drop=(), **fields):
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in drop}
    path.write_text(json.dumps(kept | fields))


@pytest.fixture
def source(tmp_path):
    return tiny_folder(tmp_path / "model", "llama")


def test_what_a_model_needs_travels_through_two_edits_and_the_rest_is_named(tmp_path):
    source = tiny_folder(tmp_path / "model", "bert", "Base")
    travelling = ["LICENSE", "NOTICE.txt", "preprocessor_config.json", "2_Dense/model.safetensors"]
    named = ["hf_token.txt", "customers.csv", "license_key.txt", ".env", "tokenizer_notes.txt", "tf_model.h5"]
    staying = [*named, "onnx/config.json", ".git/HEAD", "checkpoint-5/optimizer.pt", "2_Dense/train.csv"]
    for name in [*travelling, *staying, "README.md"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    modules = [{"path": path, "type": "Other"} for path in ("", "2_Dense")]
    (source / "modules.json").write_text(json.dumps(modules))

    first = sliced(source)
    assert all(name in " ".join(first.notes) for name in [*named, "onnx/", "checkpoint-5/"])
    first.save(tmp_path / "once")
    second = sliced(manyheads.load(tmp_path / "once"), "L1H0")
    assert "stay behind" not in " ".join(second.notes)
    second.save(tmp_path / "twice")
    for out in (tmp_path / "once", tmp_path / "twice"):
        assert [(out / name).read_text() for name in travelling] == travelling
        assert (out / "README.source.md").read_text() == "README.md"
        assert not names_in(out) & set(staying)
        assert not any(b"customers" in (out / name).read_bytes() for name in names_in(out))


def test_a_link_is_followed_only_into_the_hubs_cache(tmp_path):
    repository = tmp_path / "models--acme--tiny"
    source = tiny_folder(repository / "snapshots/abc", "llama")
    for name, home in (("LICENSE", repository), ("NOTICE", tmp_path / "private")):
        (home / "blobs").mkdir(parents=True)
        (home / "blobs/file").write_text(name)
        (source / name).symlink_to(home / "blobs/file")
    edited = sliced(source)
    edited.save(tmp_path / "out")
    assert names_in(tmp_path / "out") & {"LICENSE", "NOTICE"} == {"LICENSE"}
    assert "NOTICE" in " ".join(edited.notes)

    (source / "chat_template.jinja").symlink_to(tmp_path / "private/blobs/file")
    with pytest.raises(manyheads.ManyheadsError, match="no chat template"):
        sliced(source)


def test_no_saved_file_holds_a_path_of_this_machine(source, tmp_path):
    healed = manyheads.heal(sliced(source).model, teacher=source, steps=1, data=TOO_SHORT_TO_SCORE)
    healed.save(tmp_path / "out")
    manyheads.export(tmp_path / "out", tmp_path / "out/model.gguf", to="gguf")
    for name in names_in(tmp_path / "out"):
        assert tmp_path.name.encode() not in (tmp_path / "out" / name).read_bytes(), name


@pytest.mark.parametrize(
    ("name", "public"),
    [
        ("acme/tiny", "acme/tiny"),
        ("/home/ann/runs/tiny/", "tiny"),
        ("../ann/tiny", "tiny"),
        (r"C:\Users\ann\tiny", "tiny"),
        ("/home/ann/hub/models--acme--tiny/snapshots/abc", "acme/tiny"),
    ],
)
def test_a_model_is_published_under_its_hub_name_or_its_folders_last_part(name, public):
    assert public_name(name) == public


def test_a_file_that_has_gone_from_the_source_does_not_cost_the_edit(source, tmp_path):
    (source / "LICENSE").touch()
    edited = sliced(source)
    (source / "LICENSE").unlink()
    with pytest.warns(UserWarning, match="LICENSE"):
        edited.save(tmp_path / "out")
    assert "model.safetensors" in names_in(tmp_path / "out")


@pytest.mark.parametrize("heads", ["L0H1", EVERY_LAYER])
def test_unused_tensors_are_kept_unless_they_describe_the_old_heads(heads, source, tmp_path):
    kept = {
        "v_head.summary.weight": torch.randn(1, 32).half(),
        "model.layers.2.eh_proj.weight": torch.randn(3, 3),
    }
    stale = {"model.layers.0.self_attn.k_scale": torch.ones(2)}
    weights = source / "model.safetensors"
    save_file(load_file(weights) | kept | stale, source / "new", {"format": "pt"})
    (source / "new").replace(weights)
    for model in (source, transformers.AutoModelForCausalLM.from_pretrained(source)):
        edited = sliced(model, heads)
        assert "stay behind: model.layers.0.self_attn.k_scale" in " ".join(edited.notes)
        edited.save(tmp_path / "out", overwrite=True)
        saved = load_file(tmp_path / "out/model.safetensors")
        torch.testing.assert_close({name: saved[name] for name in kept}, kept, atol=0, rtol=0)
        assert not stale.keys() & saved.keys()


def test_tensors_that_transformers_renames_are_not_taken_for_unused(tmp_path):
    media_model("vit").save_pretrained(tmp_path / "model")
    media_processor("vit").save_pretrained(tmp_path / "model")
    once = manyheads.prune(tmp_path / "model", remove_heads="L0H1", fit="none")
    edited = manyheads.prune(once.model, remove_heads="L1H0", fit="none")
    edited.save(tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors").keys() == edited.model.state_dict().keys()


@pytest.fixture
def splits_digits(source):
    """Its tokenizer.json has a step that the class in its settings leaves out, as SmolLM2's has."""
    definition = Tokenizer.from_file(str(source / "tokenizer.json"))
    definition.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), definition.pre_tokenizer]
    )
    definition.save(str(source / "tokenizer.json"))
    rewrite(
        source / "tokenizer_config.json",
        tokenizer_class="GPT2Tokenizer",
        additional_special_tokens=["<mask>"],
    )
    return source


@pytest.mark.parametrize("passed", [False, True])
def test_the_tokenizers_files_are_copied_as_they_are(passed, splits_digits, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(splits_digits)
    tokenizer(LIST, truncation=True, max_length=4)
    sliced(splits_digits, tokenizer=tokenizer if passed else None).save(tmp_path / "out")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (splits_digits / name).read_bytes()


def test_a_changed_tokenizer_keeps_its_changes_and_its_published_steps(splits_digits, tmp_path):
    edited = sliced(splits_digits)
    edited.tokenizer.pad_token = "<pad>"
    edited.tokenizer.chat_template = "{{ messages[0].content }}!"
    edited.save(tmp_path / "out")
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert (loaded.pad_token, loaded.chat_template) == ("<pad>", edited.tokenizer.chat_template)
    steps = [
        json.loads((each / "tokenizer.json").read_text())["pre_tokenizer"]
        for each in (splits_digits, tmp_path / "out")
    ]
    assert steps[0] == steps[1]
    # transformers 4 takes this key for a mapping, and fails on a list.
    assert "extra_special_tokens" not in json.loads((tmp_path / "out/tokenizer_config.json").read_text())


def test_the_sources_tokenizer_files_do_not_overrule_a_tokenizer_that_was_given(source, tmp_path):
    (source / "chat_template.jinja").write_text("the source's")
    sliced(source, tokenizer=tiny_tokenizer("llama")).save(tmp_path / "out")
    assert "chat_template.jinja" not in names_in(tmp_path / "out")


@pytest.mark.parametrize(
    "edit", [sliced, lambda model: manyheads.share(model, kv_heads=1, fit="none", data=TOO_SHORT_TO_SCORE)]
)
def test_a_tokenizer_that_is_known_by_its_models_type_survives_a_change_of_type(edit, tmp_path):
    source = tiny_folder(tmp_path / "model", "gpt2", vocab_size=520)
    (source / "tokenizer_config.json").write_text("{}")
    edit(source).save(tmp_path / "out")
    before, after = (
        transformers.AutoTokenizer.from_pretrained(each, trust_remote_code=False)
        for each in (source, tmp_path / "out")
    )
    assert (after(LIST), after.eos_token) == (before(LIST), "<|endoftext|>")


YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 80}


@pytest.mark.parametrize(
    ("family", "heads", "fields"),
    [
        ("llama", EVERY_LAYER, {"rope_theta": 1e5, "rope_scaling": YARN, "torch_dtype": "float32"}),
        ("gemma3_text", EVERY_LAYER, {"rope_theta": 5e5, "rope_local_base_freq": 500.0}),
        ("gpt_neox", "L0H1", {"rotary_emb_base": 500, "rotary_pct": 0.5}),
        ("t5", "enc.L0H1", {"tie_word_embeddings": False}),
    ],
)
def test_the_config_keeps_the_fields_that_transformers_4_reads(family, heads, fields, tmp_path):
    source = tiny_folder(tmp_path / "model", family)
    rewrite(source / "config.json", drop=["rope_parameters", "dtype", "scale_decoder_outputs"], **fields)
    sliced(source, heads).save(tmp_path / "out")
    saved = json.loads((tmp_path / "out/config.json").read_text())
    assert {name: saved.get(name) for name in fields} == fields


def test_a_rope_that_the_user_set_is_not_overruled_by_the_sources(source, tmp_path):
    rewrite(source / "config.json", drop=["rope_parameters"], rope_theta=1e5, rope_scaling=YARN)
    model = tiny_model("llama", rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0})
    model.name_or_path = str(source)
    sliced(model, EVERY_LAYER).save(tmp_path / "out")
    saved = json.loads((tmp_path / "out/config.json").read_text())
    assert (saved["rope_theta"], saved["rope_scaling"]) == (50, {"rope_type": "linear", "factor": 4})
