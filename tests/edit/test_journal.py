import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import manyheads
from manyheads import ManyheadsError
from manyheads.edit.journal import Journal
from manyheads.edit.settings import Effort

from support.fit import SMALL_FIT, slow_clock
from support.tiny import prose, tiny_folder, tiny_model, tiny_tokenizer

TEXT = {"tokens": 128, "context": 16}
QUICK = replace(SMALL_FIT, effort=Effort.QUICK)
COMMAND = "prune", "model", "--remove=50%", "--tokens=256", "--context=32"


def pruned(home, **keywords):
    given = {"remove": 0.5, "fit": QUICK, "data": prose(), "resume": home / "work"} | TEXT | keywords
    return manyheads.prune(home / "model", **given)


@pytest.mark.parametrize("writes", [2, 5, 8])
def test_an_interrupted_run_resumes_to_the_same_checkpoint(cli, tmp_path, monkeypatch, writes):
    tiny_folder(tmp_path / "model", "llama")
    slow_clock(monkeypatch)
    write, written, limit = Journal.write, [], math.inf

    def write_until_interrupted(journal, stage, tensors):
        write(journal, stage, tensors)
        written.append(stage)
        if len(written) == limit:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "write", write_until_interrupted)
    assert cli(*COMMAND, "-o", "whole").status == 0
    uninterrupted, limit = list(written), writes
    written.clear()
    assert cli(*COMMAND, "-o", "out").status == 130
    assert not (tmp_path / "out").exists()
    assert "Resumed" in cli(*COMMAND, "-o", "out").out
    assert written == uninterrupted
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "out"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out", "whole"]


def other_config(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))


def one_other_weight(model):
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][0, 1] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def other_tokenizer(model):
    tokenizer = tiny_tokenizer("llama")
    tokenizer.add_special_tokens({"additional_special_tokens": ["~"]})
    tokenizer.save_pretrained(model)


@pytest.mark.parametrize(
    ("changed", "change", "keywords"),
    [
        ("config", other_config, {}),
        ("weights", one_other_weight, {}),
        ("tokenizer", other_tokenizer, {}),
        ("dtype", None, {"dtype": "bf16"}),
        ("settings", None, {"seed": 1}),
        ("settings", None, {"fit": replace(QUICK, statistics_tokens=64)}),
        ("text", None, {"data": prose()[1:]}),
    ],
)
def test_work_is_not_resumed_after_any_of_its_inputs_has_changed(tmp_path, changed, change, keywords):
    tiny_folder(tmp_path / "model", "llama")
    pruned(tmp_path)
    if change:
        change(tmp_path / "model")
    again = pruned(tmp_path, **keywords)
    [note] = [note for note in again.notes if "set aside" in note]
    assert changed in note.partition("a change in:")[2]
    assert again.after == pruned(tmp_path, resume=None, **keywords).after


def test_work_with_other_inputs_is_set_aside_and_found_again(cli, tmp_path, monkeypatch):
    tiny_folder(tmp_path / "model", "llama")
    pruned(tmp_path)
    stages = {path.name: path.read_bytes() for path in (tmp_path / "work").iterdir()}
    other = pruned(tmp_path, seed=1)
    [aside] = tmp_path.glob("work-*")
    assert any(str(aside) in note for note in other.notes)
    assert {path.name: path.read_bytes() for path in aside.iterdir()} == stages

    monkeypatch.setattr(Journal, "write", lambda *_: pytest.fail("a stage was computed again"))
    assert "Resumed an interrupted run." in pruned(tmp_path).notes
    # The folder is now the first run's again, and saving the other result must leave it alone.
    other.save(tmp_path / "out")
    assert {path.name: path.read_bytes() for path in (tmp_path / "work").iterdir()} == stages


def test_saving_deletes_only_what_the_journal_wrote(tmp_path):
    tiny_folder(tmp_path / "model", "llama")
    edited = pruned(tmp_path)
    for name in ("notes.txt", "adapter.safetensors"):
        (tmp_path / "work" / name).write_text("keep")
    edited.save(tmp_path / "work/model")
    assert {path.name for path in (tmp_path / "work").iterdir()} == {
        "adapter.safetensors",
        "model",
        "notes.txt",
    }
    assert manyheads.load(tmp_path / "work/model").config.manyheads["edits"]


def test_an_edit_that_keeps_no_journal_leaves_another_runs_alone(tmp_path):
    tiny_folder(tmp_path / "model", "llama")
    pruned(tmp_path)
    pruned(tmp_path, remove=None, remove_heads="L0H0", fit="none").save(tmp_path / "out")
    assert (tmp_path / "work/moments.safetensors").exists()


def test_healing_is_not_resumed_with_a_teacher_of_another_config(tmp_path):
    keywords = {"tokenizer": tiny_tokenizer("llama"), "steps": 1, "resume": tmp_path / "work"} | TEXT
    for epsilon in (1e-6, 0.1):
        teacher = tiny_model("llama", seed=1, rms_norm_eps=epsilon)
        healed = manyheads.heal(tiny_model("llama"), teacher=teacher, **keywords)
    assert any("a change in: config." in note for note in healed.notes)


def test_a_second_run_into_one_folder_is_refused_while_the_first_lives(cli, tmp_path, monkeypatch):
    tiny_folder(tmp_path / "model", "llama")
    write, refusals = Journal.write, []

    def write_and_start_another(journal, stage, tensors):
        write(journal, stage, tensors)
        with ThreadPoolExecutor() as other:
            refusals.append(other.submit(pruned, tmp_path, resume=tmp_path / "out.unfinished").exception())

    monkeypatch.setattr(Journal, "write", write_and_start_another)
    assert cli(*COMMAND, "--fit=quick", "-o", "out").status == 0
    assert refusals
    assert all("another run is working" in str(refusal) for refusal in refusals)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]


def test_a_folder_with_other_files_is_not_taken_for_unfinished_work(tmp_path):
    tiny_folder(tmp_path / "model", "llama")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/notes.txt").write_text("keep")
    with pytest.raises(ManyheadsError, match="something other"):
        pruned(tmp_path)


def test_data_inside_the_output_or_the_unfinished_work_is_never_lost(cli, tmp_path):
    tiny_folder(tmp_path / "model", "llama")
    pruned(tmp_path).save(tmp_path / "out")
    pruned(tmp_path)
    for folder in ("out", "work"):
        (tmp_path / folder / "text.txt").write_text("".join(prose()))
    assert "holds the input" in cli(*COMMAND, "--data=out/text.txt", "-o", "out", "--overwrite").error
    with pytest.raises(ManyheadsError, match="holds the input"):
        pruned(tmp_path, data=tmp_path / "work/text.txt")
    with pytest.raises(ManyheadsError, match=r"text\.txt"):
        pruned(tmp_path, data=tmp_path / "out/text.txt", resume=None).save(tmp_path / "out", overwrite=True)
    assert len(list(tmp_path.glob("*/text.txt"))) == 2


def test_the_settings_of_the_fit_are_recorded(tmp_path):
    tiny_folder(tmp_path / "model", "llama")
    pruned(tmp_path).save(tmp_path / "out")
    [edit] = json.loads((tmp_path / "out/config.json").read_text())["manyheads"]["edits"]
    assert (edit["settings"]["fit"], edit["fit_settings"]["layer_steps"]) == ("quick", SMALL_FIT.layer_steps)
