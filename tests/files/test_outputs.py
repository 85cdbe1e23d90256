import sys
from pathlib import Path

import pytest

from manyheads.errors import ManyheadsError
from manyheads.files.writing.outputs import check_outputs, own_kind

from support.tiny import tiny_folder

PAGE = '<!doctype html>\n<html lang="en">\n<head>\n<title>gpt2 · manyheads</title>\n'
TABLE = "id,roles,importance,entropy\r\nL0H0,local idle,-1e-05,\r\nenc.L0H1,,0.25,3.5\r\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data/inner/a.csv", "elsewhere/b.csv"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("text\na\n")
    Path("data/report.html").write_text(PAGE)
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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("report.html", "<!doctype html>\n<title>What I think of manyheads</title>"),
        ("heads.csv", "id,roles\r\n1,admin\r\n"),
        ("heads.csv", TABLE.replace("3.5", "3.5,look at this one")),
        ("curve.png", "a photo"),
        ("model.gguf", "GGUF of someone else's"),
    ],
)
def test_a_file_that_manyheads_did_not_write_is_refused(name, content):
    Path(name).write_bytes(content.encode())
    Path("link").symlink_to(name)
    for output in (name, "link"):
        with pytest.raises(ManyheadsError, match="did not write"):
            check_outputs([output], [])


def test_an_earlier_table_may_be_replaced_unless_it_is_read():
    Path("data/heads.csv").write_bytes(TABLE.encode())
    Path("empty.html").touch()
    check_outputs(["data/heads.csv", "data/report.html", "empty.html", "/dev/null"], [])
    with pytest.raises(ManyheadsError, match="would be lost"):
        check_outputs(["data/heads.csv"], ["data"])


def test_inspect_replaces_its_own_page_and_table_and_no_other(cli):
    tiny_folder(Path("model"), "gpt2")
    command = "inspect", "model", "--tokens=32", "--csv=heads.csv"
    Path("report.html").write_text("My report")
    assert "did not write" in cli(*command).error
    assert Path("report.html").read_text() == "My report"
    Path("report.html").unlink()
    assert cli(*command).status == 0
    assert [own_kind(Path(name)) for name in ("report.html", "heads.csv")] == ["page", "table"]
