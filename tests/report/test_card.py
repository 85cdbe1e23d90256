"""The model card says what was done, on which data, and how sure each figure is."""

import json

import manyheads
from manyheads.report.card import card_files, model_card

from support.tiny import prose, tiny_folder


def card_of(**edit):
    given = {
        "command": "prune",
        "settings": {},
        "warnings": [],
        "before": {"heads": 8},
        "after": {"heads": 8},
    }
    return model_card({"source": "a", "edits": [given | edit]}, "AutoModel", "stock")


def test_samples_stay_text():
    figures = {"samples": [{"prompt": "Say", "text": "<b>`hi`\n# there\x1b[2J"}]}
    assert "- After: `` <b>`hi` # there?[2J ``" in card_of(before=figures, after=figures)


def test_a_share_stays_within_its_range_and_its_change_has_an_error():
    before = {"quoting": 1.0, "errors": {"quoting": 0.54}, "contexts": {"long": 64}}
    after = before | {"quoting": 0.5, "errors": {"quoting": 0.07}, "change_errors": {"quoting": 0.12}}
    row = "| Quoting at 64 tokens | 100% (46% to 100%) | 50% ± 7% | -50 ± 12 points |"
    assert row in card_of(before=before, after=after)


def test_a_windowed_models_card_has_its_windows_and_its_curve():
    curve = [{"name": "window", "cache": share, "divergence": 0.001 / share} for share in (0.1, 0.5)]
    windows = {"L0H0": None, "L0H1": 32, "L1H0": 32, "L1H1": 32}
    outcome = {"windows": windows, "bits": {"L0H1": [4, 2]}, "context": 2048, "curve": curve}
    edit = {"command": "window", "settings": {}, "warnings": [], "before": {}, "after": {}} | outcome
    files = card_files({"source": "a", "edits": [edit]}, "AutoModel", "bundled", reads_text=True)
    card = files["README.md"].decode()
    assert "| All |  | 1 |\n| 32 | 4-bit keys, 2-bit values | 1 |\n| 32 | Dropped | 2 |" in card
    assert "(edit-1.png)" in card
    assert files["edit-1.png"].startswith(b"\x89PNG")


def test_the_card_names_the_data_and_no_folder_of_the_user(tmp_path):
    home = tmp_path / "private-home"
    model = tiny_folder(home / "model", "llama")
    (home / "notes.txt").write_text("".join(prose()))
    healed = manyheads.heal(model, teacher=model, steps=1, data=home / "notes.txt", tokens=128, context=32)
    healed.save(tmp_path / "out")
    card, config = ((tmp_path / "out" / name).read_text() for name in ("README.md", "config.json"))
    assert "calibrated on 128 tokens of `notes.txt`" in card
    assert "| Perplexity at 32 tokens |" in card
    assert "private-home" not in card + json.dumps(json.loads(config)["manyheads"]["edits"])

    # An earlier release recorded whole paths.
    record = json.loads(config)["manyheads"] | {"source": str(model)}
    record["edits"][0]["settings"]["teacher"] = str(model)
    assert "private-home" not in model_card(record, "AutoModel", "stock")
