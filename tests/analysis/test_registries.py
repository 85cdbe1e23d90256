"""A new role or method is one module and one registry line, and every output then has it."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

from manyheads.analysis import importance, roles
from manyheads.analysis.importance.registry import METHODS, Method
from manyheads.analysis.roles.registry import ROLES, Role

from support.hand_built import hand_built
from support.tiny import tiny_tokenizer

ROLE_MODULE = """
from manyheads.analysis.reduction import mean_scores
from manyheads.analysis.roles.evidence import label_heads


def three_back_role(context):
    hooked = context.tokenizing.hooked

    def reduce(view):
        yield "three_back", view.attention_to(view.offset == -3)

    means = mean_scores(hooked, hooked.batches(context.examples), "Three back", reduce)
    return {"three_back": label_heads(means["three_back"], at_least=0.5)}
"""
METHOD_MODULE = """
def depth(ranker):
    return {head: head.layer + 0.5 for head in ranker.hooked.heads}
"""


@pytest.fixture
def extended(tmp_path, monkeypatch):
    for package, name, source in ((roles, "three_back", ROLE_MODULE), (importance, "depth", METHOD_MODULE)):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    monkeypatch.setitem(
        ROLES, "three_back", Role("Three back", "A new role.", "three_back:three_back_role", True)
    )
    monkeypatch.setitem(METHODS, "by-depth", Method("By depth", "A new method.", "depth:depth"))
    hand_built().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")


def test_every_output_shows_a_new_role_and_a_new_method(extended, cli):
    arguments = "inspect", "model", "--tokens", 64, "--rank", "by-depth"
    head = cli(*arguments, "--json", "--csv", "heads.csv").json["heads"][2]
    assert "three_back" in head["roles"]
    assert head["scores"]["by_depth"] == 0.5
    with Path("heads.csv").open(encoding="utf-8-sig") as file:
        row = list(csv.DictReader(file))[2]
    assert (float(row["three_back"]), float(row["by_depth"])) == pytest.approx((1, 0.5), abs=1e-3)
    page = Path("report.html").read_text(encoding="utf-8")
    assert "A new role." in page
    assert "A new method." in page
    assert "Three back" in cli(*arguments).out
    assert "A new method." in cli("rank", "model", "--tokens", 64, "--method", "by-depth").out


def test_help_lists_them_without_torch():
    script = """
import sys
from manyheads.analysis.importance.registry import METHODS, Method
from manyheads.analysis.roles.registry import ROLES, Role
METHODS["newmethod"] = Method("", "", "")
ROLES["newrole"] = Role("", "", "")
from manyheads.cli.app import run
run(["inspect", "--help"])
run(["rank", "--help"])
assert not {"torch", "transformers"} & set(sys.modules)
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert (printed.count("newmethod"), printed.count("newrole")) == (2, 1)
