"""The text that is measured where the user gives none."""

from importlib.resources import files

from manyheads.files.text.records import Record


def built_in_prose() -> list[Record]:
    text = files("manyheads.data").joinpath("prose.txt").read_text(encoding="utf-8")
    return [Record(line, running=True) for line in text.splitlines(keepends=True)]
