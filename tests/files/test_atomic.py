import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest
from safetensors.numpy import save_file

from manyheads.errors import ManyheadsError
from manyheads.files.writing import atomic
from manyheads.files.writing.atomic import check_output_folder, check_writable, write_file, writing_folder


def save(folder, content, **options):
    with writing_folder(folder, **{"overwrite": True} | options) as staging:
        for name in "ab":
            (staging / name).write_text(content)


def contents(folder):
    return [(folder / name).read_text() for name in "ab"]


@contextmanager
def files_limited_to(size):
    """Make writes fail part of the way through, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def out(tmp_path):
    save(tmp_path / "out", "old")
    return tmp_path / "out"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwriting_replaces_all_that_manyheads_wrote(out, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *paths: False)
    with writing_folder(out, overwrite=True) as staging:
        (staging / "stale").touch()
    with pytest.raises(ManyheadsError, match="pass --overwrite"):
        save(out, "new", overwrite=False)
    save(out, "new")
    assert contents(out) == ["new", "new"]
    assert not (out / "stale").exists()
    assert list(out.parent.iterdir()) == [out]


def test_overwriting_keeps_what_the_user_added(out):
    (out / "results").mkdir()
    for name in ("results/scores.json", "c"):
        (out / name).write_text("mine")
    for _ in range(2):
        with writing_folder(out, overwrite=True) as staging:
            (staging / "c").write_text("new")
    files = sorted(path for path in out.rglob("[!.]*") if path.is_file())
    assert [(path.name[:6], path.read_text()) for path in files] == [
        ("c", "new"),
        ("c.old-", "mine"),
        ("scores", "mine"),
    ]


def test_a_folder_with_the_first_marker_loses_only_its_checkpoint(out):
    (out / atomic.MARKER).write_text('{"written_by": "manyheads", "format_version": 1}\n')
    for name in (
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "modeling_manyheads.py",
        "notes.md",
    ):
        (out / name).touch()
    save(out, "old")
    assert sorted(path.name for path in out.iterdir()) == [atomic.MARKER, "a", "b", "notes.md"]


def test_ctrl_c_leaves_the_old_folder(out):
    with pytest.raises(KeyboardInterrupt), writing_folder(out, overwrite=True) as staging:
        (staging / "a").write_text("new")
        raise KeyboardInterrupt
    assert contents(out) == ["old", "old"]
    assert list(out.parent.iterdir()) == [out]


def test_a_full_disk_leaves_the_old_output(out):
    with files_limited_to(1000):
        with (
            pytest.raises(ManyheadsError, match="free space"),
            writing_folder(out, overwrite=True) as staging,
        ):
            save_file({"weight": np.zeros(1000)}, staging / "a")
        with pytest.raises(ManyheadsError, match="free space"):
            write_file(out / "a", "x" * 2000)
    assert contents(out) == ["old", "old"]
    assert sorted(path.name for path in out.parent.rglob("*")) == [atomic.MARKER, "a", "b", "out"]


KILLED_SAVE = """
import os, signal, sys
from pathlib import Path
from manyheads.files.writing.atomic import writing_folder

steps = int(sys.argv[2])
def die_in_time(event, arguments):
    global steps
    steps -= event in ("open", "os.rename", "os.remove", "ctypes.dlopen")
    if steps == 0 and event != "os.kill":
        os.kill(os.getpid(), signal.SIGKILL)

with writing_folder(Path(sys.argv[1]), overwrite=True) as staging:
    sys.addaudithook(die_in_time)
    for name in "ab":
        (staging / name).write_text("new")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps folders in one step")
def test_a_kill_at_any_step_leaves_the_old_folder_or_the_new(out):
    seen = set()
    for step in count(1):
        status = subprocess.run([sys.executable, "-c", KILLED_SAVE, out, str(step)]).returncode
        if status == 0:
            break
        assert status == -signal.SIGKILL
        seen.add(tuple(contents(out)))
        assert list(out.parent.glob("[!.]*")) == [out]
        save(out, "old")
        assert list(out.parent.iterdir()) == [out]
    assert seen == {("old", "old"), ("new", "new")}


def test_sources_are_safe_under_any_name(out, tmp_path):
    (tmp_path / "link").symlink_to(out)
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a").symlink_to(out / "a")
    for folder, source in [
        ("out", "out"),
        ("link", "out"),
        ("out", "link"),
        ("out", "out/a"),
        ("out", "links"),
    ]:
        with pytest.raises(ManyheadsError, match="the source"):
            save(tmp_path / folder, "new", sources=[tmp_path / source])
    assert contents(out) == ["old", "old"]


def test_a_folder_of_someone_elses_is_never_replaced(tmp_path):
    theirs = tmp_path / "theirs"
    with pytest.raises(ManyheadsError, match="did not write"), writing_folder(theirs, overwrite=True):
        theirs.mkdir()
        (theirs / "thesis").write_text("mine")
    with pytest.raises(ManyheadsError, match="did not write"):
        check_output_folder(theirs, overwrite=True)
    assert (theirs / "thesis").read_text() == "mine"


def test_an_empty_folder_needs_no_overwrite_unless_it_is_the_working_one(tmp_path, monkeypatch):
    save(tmp_path, "new", overwrite=False)
    assert contents(tmp_path) == ["new", "new"]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ManyheadsError, match="working folder"):
        save(tmp_path, "newer")


def test_checks_come_early_and_leave_nothing_behind(tmp_path):
    check_writable(tmp_path / "new" / "page.html")
    check_output_folder(tmp_path / "new" / "model", overwrite=False)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    for path in (tmp_path / "file" / "below", tmp_path / "new" / ("x" * 300)):
        with pytest.raises(ManyheadsError, match="cannot write"):
            check_writable(path)
        with pytest.raises(ManyheadsError, match="cannot write"):
            check_output_folder(path, overwrite=False)
    with pytest.raises(ManyheadsError, match="is a folder"):
        check_writable(tmp_path)
    with pytest.raises(ManyheadsError, match="is a file"):
        check_output_folder(tmp_path / "file", overwrite=True)


def test_a_file_keeps_its_links_and_its_mode(tmp_path):
    page, link = tmp_path / "new" / "page", tmp_path / "link"
    write_file(page, b"old")
    page.chmod(0o640)
    link.symlink_to(page)
    write_file(link, "東京\n")
    assert (page.read_bytes(), page.stat().st_mode & 0o777) == ("東京\n".encode(), 0o640)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_file(tmp_path / "pipe", "text")
        assert reader.read() == "text"


def test_whoever_may_read_a_folders_other_files_may_read_its_weights(tmp_path):
    with writing_folder(tmp_path / "out", overwrite=False) as staging:
        (staging / "config.json").write_text("{}")
        (staging / "model.safetensors").touch(0o600)
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
