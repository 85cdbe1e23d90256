"""Pages get passed on, so one holds the user's data only if asked to."""

import json
import re
from dataclasses import replace

import pytest
import soundfile
from report.page.made_up import even, made_up, with_measured

import manyheads
from manyheads.report.page.data import page_html

from support.tiny import tiny_folder, tiny_model, tiny_tokenizer
from support.tiny_media import RATE, media_data, media_model, media_processor


def data_of(path):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', path.read_text())[1])


def passages_of(path):
    heads = [head for layer in data_of(path)["layers"] for head in layer["heads"]]
    return ["".join(passage["tokens"]) for head in heads for passage in head["examples"]]


def test_a_page_holds_no_passage_and_no_name_from_the_users_data_unless_asked(cli, tmp_path):
    folder = tiny_folder(tmp_path / "private" / "model", "gpt2")
    (tmp_path / "patients.csv").write_text("text,diagnosis\n" + "Zq Zq owes Zq Zq money to Zq Zq,flu\n" * 3)
    arguments = "inspect", folder, "--data", "patients.csv", "--json"
    result, page = cli(*arguments).json, tmp_path / "report.html"
    assert passages_of(page) == []
    assert not re.search("patients|diagnosis|private", page.read_text())
    assert "diagnosis" in " ".join(result["notes"])

    assert cli(*arguments, "--show-data").json == result
    assert any("Zq" in passage for passage in passages_of(page))


@pytest.mark.parametrize("path", [".", "/home/ann/mine"])
def test_the_notes_name_a_model_by_its_folder_alone(path, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path / "mine")
    inspection = with_measured(replace(made_up(even(1, 2)), model=path), notes=[f"See {path} now. Or not."])
    assert '"notes":["See mine now. Or not."]' in page_html(inspection)


def test_a_notebook_gets_the_same_page_and_the_built_in_prose_is_still_quoted():
    given = {"model": tiny_model("t5"), "tokenizer": tiny_tokenizer("t5"), "tokens": 64}
    assert "&quot;promotes&quot;:" in manyheads.inspect(**given)._repr_html_()
    assert "&quot;promotes&quot;:" not in manyheads.inspect(**given, data=["Zq owes Zq money."])._repr_html_()


@pytest.mark.parametrize(("family", "flag"), [("clip", "image"), ("whisper", "audio")])
def test_a_page_holds_only_the_images_and_recordings_that_were_asked_for(family, flag, tmp_path):
    paths = [tmp_path / (name + (".png" if flag == "image" else ".wav")) for name in ("secret", "named")]
    for path, item in zip(paths, media_data(family, 2), strict=True):
        item.save(path) if flag == "image" else soundfile.write(path, item, RATE)

    def shown(**options):
        census = manyheads.inspect(
            media_model(family), tokenizer=media_processor(family), data=paths[0], **options
        )
        census.save(tmp_path / "page.html")
        texts = data_of(tmp_path / "page.html")["texts"]
        assert ('<script id="array-' in (tmp_path / "page.html").read_text()) == bool(texts)
        assert any(f"--{flag}" in note for note in census.notes) != bool(texts)
        return [text["text"].split(".")[0] for text in texts]

    assert shown() == []
    assert shown(**{flag: paths[1]}) == ["named"]
    assert shown(**{flag: paths[1]}, show_data=True) == ["named", "secret"]
