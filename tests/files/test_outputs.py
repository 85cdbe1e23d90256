import sys
from pathlib import Path

import pytest

from manyheads.errors import ManyheadsError
from manyheads.files.writing.outputs import check_outputs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data/inner/a.csv", "data/report.html", "elsewhere/b.csv"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("text\na\n")
    Path("soft.csv").symlink_to("data/inner/a.csv")
    Path("hard.csv").hardlink_to("data/inner/a.csv")
    Path("data/link.csv").symlink_to("../elsewhere/b.csv")


@pytest.mark.parametrize(
    ("output", "source"),
    [
        ("data/inner/../inner/a.csv", "data/inner/a.csv"),
        ("soft.csv", "data/inner/a.csv"),
        ("data/inner/a.csv", "soft.csv"),
        ("hard.csv", "data/inner/a.csv"),
        ("data/inner/a.csv", "data"),
        ("elsewhere/b.csv", "data"),
        ("data", "soft.csv"),
        ("data/report.html", "data/report.html"),
    ],
)
def test_an_output_that_would_replace_an_input_is_refused(output, source):
    with pytest.raises(ManyheadsError, match="would be lost"):
        check_outputs([None, output], [None, "owner/name", [Path(source)]])


def test_new_files_and_earlier_reports_are_allowed_in_an_input_folder():
    check_outputs(["data/new.csv", "data/report.html"], ["data", ["a text " * 999], object()])
    with pytest.raises(ManyheadsError, match="two outputs"):
        check_outputs(["data/new.csv", Path("data/new.csv").absolute()], [])


def test_standard_input_may_be_a_file(monkeypatch):
    with Path("hard.csv").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        with pytest.raises(ManyheadsError, match="standard input"):
            check_outputs(["soft.csv"], [Path("-")])
