"""Unfinished work of every released format is resumed, or kept."""

import json

from safetensors.torch import save_file

from manyheads.edit.journal import JOURNAL_VERSION, Journal

from support.saved_formats import (
    FROZEN,
    formula_weights,
    journals,
)
from support.tiny import tiny_folder


def frozen(kind, version):
    return json.loads((FROZEN / f"{kind}-{version}.json").read_text())


def test_unfinished_work_is_laid_out_as_it_was_released(tmp_path):
    source = frozen("checkpoints", 1)["stock-llama-as-mistral"]
    assert journals(source, tmp_path) == frozen("journals", JOURNAL_VERSION)


def test_unfinished_work_of_the_first_format_is_set_aside_whole(tmp_path):
    """It does not say which config or tokenizer it belongs to."""
    for verb, journal in frozen("journals", 1).items():
        (tmp_path / verb).mkdir()
        (tmp_path / verb / "manyheads-resume.json").write_text(json.dumps(journal["manifest"]))
        for stage, shapes in journal["stages"].items():
            save_file(formula_weights(shapes), tmp_path / verb / f"{stage}.safetensors")
        files = {path.name: path.read_bytes() for path in (tmp_path / verb).iterdir()}

        opened = Journal(tmp_path / verb, frozen("journals", JOURNAL_VERSION)[verb]["manifest"]["inputs"])
        [aside], [note] = tmp_path.glob(f"{verb}-*"), opened.notices
        assert str(aside) in note
        assert {path.name: path.read_bytes() for path in aside.iterdir()} == files
        assert all(opened.read(stage) is None for stage in journal["stages"])


def test_unfinished_work_of_a_later_format_is_refused_and_kept(cli, tmp_path):
    manifest = tmp_path / "out.unfinished/manyheads-resume.json"
    manifest.parent.mkdir()
    manifest.write_text(json.dumps({"format_version": JOURNAL_VERSION + 1}))
    model = tiny_folder(tmp_path / "model", "llama")
    assert "upgrade manyheads" in cli("prune", model, "--keep=4", "--context=16", "-o", "out").error
    assert manifest.exists()
