"""Unfinished work of every released format is resumed, or kept."""

import json

import torch
from safetensors.torch import save_file

from manyheads.edit.fit.optimizer import RelativeAdam
from manyheads.edit.journal import JOURNAL_VERSION, Journal

from support.saved_formats import (
    FROZEN,
    formula_weights,
    journals,
    run_verbs,
)
from support.tiny import tiny_folder


def frozen(kind, version):
    return json.loads((FROZEN / f"{kind}-{version}.json").read_text())


def test_unfinished_work_is_laid_out_as_it_was_released(tmp_path):
    source = frozen("checkpoints", 1)["stock-llama-as-mistral"]
    assert journals(source, tmp_path) == frozen("journals", JOURNAL_VERSION)


def test_unfinished_work_of_the_first_format_resumes(tmp_path, monkeypatch):
    released = frozen("journals", 1)
    for verb, journal in released.items():
        (tmp_path / verb).mkdir()
        (tmp_path / verb / "manyheads-resume.json").write_text(json.dumps(journal["manifest"]))
        for stage, shapes in journal["stages"].items():
            tensors = {name: tensor.abs() for name, tensor in formula_weights(shapes).items()}
            if stage == "samples":
                tensors = {"ids": torch.arange(4, 260).view(shapes["ids"])}
            elif stage == "moments":
                tensors = {name: torch.eye(shape[-1]).expand(shape).clone() for name, shape in shapes.items()}
            elif "step" in shapes:
                tensors["step"] = torch.tensor(1)
            save_file(tensors, tmp_path / verb / f"{stage}.safetensors")

    written, first_steps = [], {}
    write, advance = Journal.write, RelativeAdam.advance
    monkeypatch.setattr(Journal, "write", lambda *given: written.append(given[1]) or write(*given))

    def noting_advance(optimizer):
        first_steps.setdefault(optimizer, optimizer.step)
        advance(optimizer)

    monkeypatch.setattr(RelativeAdam, "advance", noting_advance)
    for verb, edited in run_verbs(frozen("checkpoints", 1)["stock-llama-as-mistral"], tmp_path).items():
        assert any(note.startswith("Resumed") for note in edited.notes)
        manifest = json.loads((tmp_path / verb / "manyheads-resume.json").read_text())
        assert manifest["format_version"] == JOURNAL_VERSION
    assert set(written) == {
        "lists",
        "remarks",
        "edit-whole",
        "heal",
    }  # the new stages, and the unfinished ones
    assert list(first_steps.values()) == [1, 1, 1]


def test_unfinished_work_of_a_later_format_is_refused_and_kept(cli, tmp_path):
    manifest = tmp_path / "out.unfinished/manyheads-resume.json"
    manifest.parent.mkdir()
    manifest.write_text(json.dumps({"format_version": JOURNAL_VERSION + 1}))
    model = tiny_folder(tmp_path / "model", "llama")
    assert "upgrade manyheads" in cli("prune", model, "--keep=4", "--context=16", "-o", "out").error
    assert manifest.exists()
