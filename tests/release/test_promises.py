"""Programs and files made for an earlier release keep working. No line of `frozen/` is ever changed or removed."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import manyheads
from manyheads.edit.fit.optimizer import RelativeAdam
from manyheads.edit.journal import JOURNAL_VERSION, Journal
from manyheads.record import RECORD_VERSION

from support.saved_formats import (
    FROZEN,
    formula_weights,
    journals,
    pinned_surface,
    rebuild,
    run_verbs,
    some_logits,
)
from support.surface import surface
from support.tiny import prose, tiny_folder, tiny_tokenizer

PINNED = pinned_surface()


def frozen(kind, version):
    return json.loads((FROZEN / f"{kind}-{version}.json").read_text())


def test_the_public_surface_is_the_pinned_one():
    present = surface()
    assert not PINNED - present, "released programs rely on these"
    assert not present - PINNED, "make these private, or pin them for good with `python -m support.freeze`"


def test_the_manual_names_every_public_name_and_flag():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    names = {line.split()[-1] for line in PINNED if re.fullmatch(r"python \w+|command \w+ -.*", line)}
    assert not {name for name in names if not re.search(rf"[`. ]{name}(?![\w-])", manual)}


@pytest.mark.parametrize(
    "description",
    [
        pytest.param(description, id=f"{name}-{version}")
        for version in range(1, RECORD_VERSION + 1)
        for name, description in frozen("checkpoints", version).items()
    ],
)
def test_a_checkpoint_of_every_format_opens_whole_and_can_be_edited(description, tmp_path):
    model = manyheads.load(rebuild(description, tmp_path / "old"), device="cpu")
    assert some_logits(model) == pytest.approx(description["logits"], abs=1e-4)
    first, *rest = description["heads"]
    if "sink_tokens" in description["config"]["manyheads"]:  # windows come last, and only heal may follow
        text = {"tokenizer": tiny_tokenizer(), "data": prose(), "tokens": 32, "context": 16}
        edited, rest = manyheads.heal(model, teacher=tmp_path / "old", steps=1, **text), [first, *rest]
        assert edited.model.config.manyheads["layers"] == description["config"]["manyheads"]["layers"]
    else:
        edited = manyheads.prune(model, remove_heads=[first], fit="none")
    assert sorted(head for layer in edited.groups for group in layer for head in group) == rest
    assert edited.model.config.manyheads["edits"][:-1] == description["config"]["manyheads"]["edits"]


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
