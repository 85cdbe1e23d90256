import re
import signal

import pytest

import manyheads

from support.forked import forked
from support.tiny import tiny_folder

TEXT = "--tokens=256", "--context=32", "--device=cpu"
COMMANDS = {
    "prune": ("prune", "model", "--remove=50%", *TEXT),
    "share": ("share", "model", "--kv-heads=1", *TEXT),
    "heal": ("heal", "small", "--teacher=model", "--steps=6", *TEXT),
    "window": ("window", "model", "--cache=70%", "--tokens=128", "--context=64", "--device=cpu"),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def home(tmp_path):
    source = tiny_folder(tmp_path / "model", "llama")
    manyheads.share(source, kv_heads=1, method="mean", tokens=32, context=32).save(tmp_path / "small")
    sources = {name: contents(tmp_path / name) for name in ("model", "small")}
    yield tmp_path
    assert {name: contents(tmp_path / name) for name in sources} == sources


@pytest.mark.parametrize("verb", COMMANDS)
def test_a_killed_run_leaves_nothing_that_looks_finished_and_resumes_to_the_same_files(home, verb):
    status, printed = forked(home, *COMMANDS[verb], "-o", "whole")
    assert status == 0, printed
    whole, flushes = contents(home / "whole"), int(re.search(r"(\d+) flushes", printed)[1])
    saving = flushes - len(whole) - 1  # the first flush of the checkpoint's own files
    for moment in (1, saving // 2, saving + 2):
        out = f"out{moment}"
        assert forked(home, *COMMANDS[verb], "-o", out, kill_at=moment)[0] == -signal.SIGKILL
        assert not (home / out).exists()
        assert not list(home.glob(f"{out}.unfinished/config.json"))
        status, printed = forked(home, *COMMANDS[verb], "-o", out)
        assert (status, "Resumed" in printed) == (0, moment > 1), printed
        assert contents(home / out) == whole
        assert [path.name for path in home.glob(f"*{out}*")] == [out]


@pytest.mark.parametrize("verb", COMMANDS)
def test_a_disk_that_fills_keeps_the_old_output_and_the_work_done(home, verb):
    command = *COMMANDS[verb], "-o", "out", "--overwrite"
    assert forked(home, *command)[0] == 0
    whole = contents(home / "out")
    for largest_file, culprit in (
        (1000, "out.unfinished"),
        (len(whole["model.safetensors"]) - 1, "write out:"),
    ):
        status, printed = forked(home, *command, largest_file=largest_file)
        assert status == 2
        assert re.match(rf"error: .*{culprit}.*enough free space", printed), printed
        assert contents(home / "out") == whole
    status, printed = forked(home, *command)
    assert (status, "Resumed" in printed) == (0, True)
    assert contents(home / "out") == whole
    assert sorted(path.name for path in home.iterdir()) == ["model", "out", "small"]
