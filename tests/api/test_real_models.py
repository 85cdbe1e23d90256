"""Whole commands on real checkpoints from the Hub."""

import os
import subprocess
import sys

import pytest

import manyheads


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "heads", "role"),
    [
        ("EleutherAI/pythia-70m", 48, "induction"),
        ("sentence-transformers/all-MiniLM-L6-v2", 72, "previous_token"),
    ],
)
def test_a_real_model_is_inspected(name, heads, role):
    census = manyheads.inspect(name, tokens=256)
    assert len(census.heads) == heads
    assert census.with_role(role)


def test_no_network_is_one_clear_error(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "manyheads", "inspect", "someone/some-model"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert "someone/some-model" in line
