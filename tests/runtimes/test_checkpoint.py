import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import manyheads
from manyheads import ManyheadsError
from manyheads.modeling import modeling_manyheads
from manyheads.models.discovery import find_layers
from manyheads.models.kinds import auto_class_name
from manyheads.report.card import model_card
from manyheads.runtimes.transformers import saving as checkpoint

from support.tiny import FAMILIES, prose, tiny_folder, tiny_inputs, tiny_model, tiny_tokenizer

SLICE = ["--remove-heads", "L0H1,L1H0,L1H1", "--fit", "none"]


def sliced(model, family="gpt2"):
    """The first layer loses every head, and the last loses one."""
    layers = find_layers(model)
    heads = [str(head) for head in (*layers[0].heads, layers[-1].heads[1])]
    return manyheads.prune(
        model, tokenizer=tiny_tokenizer(family), remove_heads=heads, fit="none", context=16
    )


def test_checkpoints_work_in_a_process_without_manyheads(tmp_path):
    edits = {family: sliced(tiny_model(family), family) for family in FAMILIES}
    edits["classifier"] = sliced(tiny_model("distilbert", "ForSequenceClassification"), "distilbert")
    edits["stock"] = manyheads.prune(
        tiny_model("llama", num_key_value_heads=4),
        tokenizer=tiny_tokenizer("llama"),
        remove_heads="0.0 1.2",
        fit="none",
    )
    cases = {}
    for name, edited in edits.items():
        edited.save(tmp_path / name)
        inputs = tiny_inputs(edited.model)
        cases[name] = auto_class_name(edited.model), inputs, edited.model(**inputs).logits.detach()
    torch.save(cases, tmp_path / "cases.pt")
    script = Path(__file__).with_name("without_manyheads.py")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    done = subprocess.run(
        [sys.executable, script, tmp_path / "cases.pt"],
        capture_output=True,
        text=True,
        env=environment,
        stdin=subprocess.DEVNULL,
    )
    assert "all used" in done.stdout, done.stdout[-300:] + done.stderr[-2000:]
    assert [layer.head_ids for layer in find_layers(manyheads.load(tmp_path / "gpt2.again"))] == [
        (),
        (0, 2, 3),
    ]


def test_what_belongs_to_the_model_travels_with_it(cli, tmp_path):
    model = tiny_model("llama", id2label={0: "no", 1: "yes"}).bfloat16()
    model.generation_config.repetition_penalty = 1.5
    tokenizer = tiny_tokenizer("llama")
    tokenizer.chat_template = "{{ messages[0].content }}!"
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    result = cli("prune", "model", *SLICE, "-o", "out", "--json").json
    assert (result["format"], result["removed"]) == ("bundled", ["L0H1", "L1H0", "L1H1"])
    assert {"parameters", "cache_bytes_per_token", "perplexity", "copying", "divergence"} <= set(
        result["after"]
    )

    out = tmp_path / "out"
    assert {path.suffix for path in out.iterdir()} == {".json", ".safetensors", ".py", ".md", ".jinja"}
    assert (out / "modeling_manyheads.py").read_text() == Path(modeling_manyheads.__file__).read_text()
    config = json.loads((out / "config.json").read_text())
    assert (config["dtype"], config["id2label"]["1"], config["manyheads"]["source"]) == (
        "bfloat16",
        "yes",
        "model",
    )
    assert config["manyheads"]["edits"][0]["settings"]["fit"] == "none"
    assert json.loads((out / "generation_config.json").read_text())["repetition_penalty"] == 1.5
    assert (out / "chat_template.jinja").read_text() == tokenizer.chat_template
    assert f"{result['after']['perplexity']:,.2f}" in (out / "README.md").read_text()
    assert (
        cli("calc", "out", "--json").json["cache_bytes_per_token"] == result["after"]["cache_bytes_per_token"]
    )


def test_every_command_takes_a_pruned_checkpoint_and_never_runs_its_code(cli, tmp_path):
    sliced(tiny_model("gpt2")).save(tmp_path / "out")
    (tmp_path / "out/modeling_manyheads.py").write_text("raise SystemExit")
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "It was", "answer": " a", "wrong": " the"}))
    few = ["--tokens", 128]
    for command in (["inspect", *few], ["rank", *few], ["circuits"], ["trace", "--prompts", "prompts.jsonl"]):
        heads = cli(command[0], "out", *command[1:], "--json").json["heads"]
        assert sorted(head["id"] for head in heads) == ["L1H0", "L1H2", "L1H3"]
    assert (
        cli("prune", "out", "--keep", 2, *few, "--fit", "quick", "-o", "again", "--json").json["after"][
            "heads"
        ]
        == 2
    )
    assert [model["heads"] for model in cli("compare", "out", "again", *few, "--json").json["models"]] == [
        3,
        2,
    ]


def test_a_bundled_checkpoint_asks_stock_loaders_for_trust(tmp_path):
    sliced(tiny_model("gpt2")).save(tmp_path / "out")
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=False)


def test_a_newer_format_is_refused(cli, tmp_path):
    sliced(tiny_model("gpt2")).save(tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    config["manyheads"]["format_version"] = 99
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    assert "upgrade manyheads" in cli("inspect", "out").error


def test_the_output_folder_is_guarded(cli, tmp_path):
    tiny_folder(tmp_path / "model", "llama")
    (tmp_path / "link").symlink_to("model")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/notes.txt").write_text("keep")
    assert "is the source" in cli("prune", "model", *SLICE, "-o", "link", "--overwrite").error
    assert "did not write" in cli("prune", "model", *SLICE, "-o", "theirs", "--overwrite").error
    assert "cannot write" in cli("prune", "absent-model", *SLICE, "-o", "theirs/notes.txt/out").error
    assert "Perplexity" in cli("prune", "model", *SLICE, "-o", "out").out
    assert "--overwrite" in cli("prune", "model", *SLICE, "-o", "out").error
    assert cli("prune", "model", *SLICE, "-o", "out", "--overwrite").status == 0
    with pytest.raises(ManyheadsError, match="is the source"):
        manyheads.prune(manyheads.load("out"), remove_heads="L0H0", fit="none").save("out", overwrite=True)


@pytest.mark.parametrize("fault", ["full disk", "interrupt", "bad tensor"])
def test_a_failed_save_leaves_the_old_checkpoint_whole(tmp_path, monkeypatch, fault):
    edited = sliced(tiny_model("gpt2"))
    edited.save(tmp_path / "out")
    old = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    save_model = checkpoint.save_model

    def faulty(model, tokenizer, folder, companions):
        save_model(model, tokenizer, folder, companions)
        weights = folder / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        if fault != "bad tensor":
            raise OSError(28, "No space left on device") if fault == "full disk" else KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save_model", faulty)
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else ManyheadsError):
        edited.save(tmp_path / "out", overwrite=True)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == old
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_models_name_stays_text_in_the_card():
    card = model_card({"source": "a`b\n# <script>", "edits": []}, "AutoModel", "stock")
    assert "# `` a`b # <script> `` with" in card


def test_compare_measures_what_the_models_themselves_give(cli, tmp_path):
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer()
    other = sliced(model)
    text = prose()[0][:200]
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    first, second = manyheads.compare(model, other, tokenizer=tokenizer, data=[text]).models
    intact, smaller = (each(ids, labels=ids) for each in (model, other.model))
    assert (first.perplexity, second.perplexity) == pytest.approx(
        (intact.loss.exp().item(), smaller.loss.exp().item()), rel=1e-4
    )
    p, q = (output.logits[0, :-1].log_softmax(-1) for output in (intact, smaller))
    assert (first.divergence, second.divergence) == pytest.approx(
        (0, (p.exp() * (p - q)).sum(1).mean().item()), rel=1e-3
    )
    assert second.agreement == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert min(second.prefill_tokens_per_second, second.decode_tokens_per_second) > 0


def test_compare_takes_other_families_and_refuses_other_tasks(cli, tmp_path):
    for family in ("t5", "bart", "bert", "llama"):
        tiny_folder(tmp_path / family, family)
    tiny_folder(tmp_path / "wider", "llama", vocab_size=600)
    assert "Decode" in cli("compare", "t5", "bart", "--tokens", 128).out
    wider = cli("compare", "llama", "wider", "--tokens", 128, "--json").json["models"][1]
    assert wider["perplexity"] > 1
    assert wider["divergence"] is None
    assert "different tasks" in cli("compare", "llama", "bert", "--tokens", 128).error
