"""Programs and files made for an earlier release keep working. No line of `frozen/` is ever changed or removed."""

import json
import re
from pathlib import Path

import pytest
import typer

import manyheads
from manyheads.cli.app import app
from manyheads.plan import RECORD_VERSION

from support.saved_formats import (
    FROZEN,
    rebuild,
    some_logits,
)
from support.tiny import prose, tiny_tokenizer


def frozen(kind, version):
    return json.loads((FROZEN / f"{kind}-{version}.json").read_text())


def test_the_manual_names_every_public_name_and_flag():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    commands = typer.main.get_command(app).commands.values()
    flags = {
        flag for command in commands for option in command.params for flag in option.opts if flag[0] == "-"
    }
    names = {*manyheads.__all__, *flags}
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
    assert some_logits(model, description.get("repeats", 1)) == pytest.approx(description["logits"], abs=1e-4)
    first, *rest = description["heads"]
    if "sink_tokens" in description["config"]["manyheads"]:  # windows come last, and only heal may follow
        text = {"tokenizer": tiny_tokenizer(), "data": prose(), "tokens": 32, "context": 16}
        edited, rest = manyheads.heal(model, teacher=tmp_path / "old", steps=1, **text), [first, *rest]
        assert edited.model.config.manyheads["layers"] == description["config"]["manyheads"]["layers"]
    else:
        edited = manyheads.prune(model, remove_heads=[first], fit="none")
    assert sorted(head for layer in edited.groups for group in layer for head in group) == rest
    assert edited.model.config.manyheads["edits"][:-1] == description["config"]["manyheads"]["edits"]
