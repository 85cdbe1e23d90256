import json
import sys
from itertools import islice
from pathlib import Path

import datasets
import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Columns, Record, read_records

CHAT = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"})


def read(data, **columns):
    return list(read_records(data, Columns(**columns)))


@given(st.text("aé東 \t,\n\u2028\x0c").filter(str.strip))
def test_the_lines_of_plain_text_join_to_give_it_back(file, text):
    records = read(file("a.txt", text))
    assert "".join(record.text for record in records) == text
    assert all(record.running and "\n" not in record.text[:-1] for record in records)


@pytest.mark.parametrize(
    "text",
    [
        "Question, then answer it\nNext, go\n",
        "[1] A note\n",
        "text\nmore\n",
        "{a}\n",
        "text|image\na|b\n",
        "Question,answer\nWhy, then, not\n",
    ],
)
def test_prose_is_not_taken_for_a_table(file, text):
    assert "".join(record.text for record in read(file("a.txt", text))) == text


@pytest.mark.parametrize(
    ("row", "record"),
    [
        ({"id": "x1", "Opinion": "a", "Sentiment": " Positive "}, Record("a", label="Positive")),
        ({"title": "t", "text": "a", "label": 1.0, "category": "c"}, Record("a", label="1")),
        ({"text": "a", "label": "1.00E+00"}, Record("a", label="1")),
        ({"text": "a", "label": 2.5}, Record("a", label="2.5")),
        ({"text": "a", "label": float("nan")}, Record("a")),
        ({"text": "a", "labels": [1, 2]}, Record("a")),
        ({"text": "a", "target": "0"}, Record("a", label="0")),
        ({"premise": "a", "hypothesis": "b", "label": 0}, Record("a", pair="b", label="0")),
        ({"sentence": "b", "question": "a"}, Record("a", pair="b")),
        ({"source": "one", "target": "eins"}, Record("one", target="eins")),
        ({"article": "a", "highlights": "b"}, Record("a", target="b")),
        ({"text": "a", "lable": 1}, Record("a", label="1")),
        ({"sentence1": "a", "sentence2": "b", "score": "4,5"}, Record("a", pair="b", score=4.5)),
        ({"prompt": "The sky is", "completion": " blue."}, Record("The sky is", target=" blue.")),
        ({"text": "a", "input_ids": [1, 2]}, Record("a")),
        ({"prompt": "Hi", "messages": list(CHAT)}, Record(messages=CHAT)),
        ({"messages": json.dumps(CHAT)}, Record(messages=CHAT)),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            Record(messages=CHAT),
        ),
        ([{"role": "User", "content": [{"type": "text", "text": "Hi"}]}], Record(messages=CHAT[:1])),
    ],
)
def test_customary_names_need_no_flags(row, record):
    assert read([row]) == [record]


def test_flags_pick_columns_in_any_case_and_inside_nested_fields():
    row = {"text": "x", "translation": {"en": "one", "de": "eins"}, "Gold Class": 2}
    chosen = read([row], text="translation.en", target="translation.de", label="gold_class")
    assert chosen == [Record("one", target="eins", label="2")]


@pytest.mark.parametrize(
    ("data", "columns", "cause"),
    [
        ([{"review": "a", "comment": "b"}], {}, "columns are 'review', 'comment'. Choose one with --column"),
        ([{"text": "a", "class": 1, "sentiment": 0}], {}, "--label-column"),
        ([{"text": "a"}], {"pair": "b"}, "no column 'b' for --pair-column; choose from 'text'"),
        ([{"text": "a"}, {"author": "b"}], {}, r"data\[1\]"),
        ([{"messages": [{"content": "a"}]}], {}, "message 1 lacks a role"),
        ("reviews.csv", {}, "bare string"),
        ({"text": ["a"]}, {}, "cannot be a dict"),
        ([Path("a"), "b"], {}, "mixes paths"),
        ([1], {}, "of type int"),
        ([{"origin": "an export", "turns": [{"speaker": "a", "says": "b"}]}], {}, "'origin', 'turns'"),
        ([{"origin": "an export"}, {"origin": "x", "turns": list(CHAT)}], {}, r"text at data\[0\]"),
        ([{"a": list(CHAT), "b": list(CHAT)}], {}, "chats in 'a', 'b'"),
        ([{"input_ids": [1, -100]}], {}, "whole numbers"),
        ([{"input_ids": "[1 2 ... 9]"}], {}, "whole numbers"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], {}, "not as long"),
        ([], {}, "holds no text"),
        (["", " \n"], {}, "holds no text"),
        (Path("no such file"), {}, "does not exist"),
        (Path("a text given as a path " * 20), {}, "too long"),
    ],
)
def test_unclear_input_is_refused(data, columns, cause):
    with pytest.raises(ManyheadsError, match=cause):
        read(data, **columns)


def test_a_folder_gives_its_data_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    files = {
        "a.txt": "one",
        "b/c.csv": "text\ntwo\n",
        "d.md": "",
        "README.md": "x",
        ".e.txt": "x",
        "f.png": "x",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    records = read(tmp_path)
    assert records == [Record("one\n", running=True), Record("two")]
    assert records[1].where == f"{tmp_path / 'b' / 'c.csv'} line 2"


@pytest.mark.parametrize(
    ("start", "line"),
    [("", "words\n"), ("text,label\n", "a,1\n"), ("", '{"text": "a"}\n'), ("[", '{"text": "a"},')],
)
def test_files_are_streamed(pipe, start, line):
    pipe((start + line * 500_000).encode())
    assert len(list(islice(read_records(Path("-")), 10))) == 10
    assert sys.stdin.buffer.tell() < 300_000


def test_data_set_objects_and_their_saved_folders(tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    train = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, -1]}, features)
    splits = datasets.DatasetDict(test=train.select([0]), train=train)
    splits.save_to_disk(tmp_path)
    parquet = tmp_path / "train.parquet"
    train.to_parquet(parquet)
    for data in (train, parquet, train.with_format("numpy"), train.to_iterable_dataset(), splits, tmp_path):
        assert read(data) == [Record("a", label="1", classes=("no", "yes")), Record("b")]
    with pytest.raises(ManyheadsError, match="choose one of 'a', 'b'"):
        read(datasets.DatasetDict(a=train, b=train))


@pytest.mark.parametrize(
    ("name", "asked"),
    [("", "None None"), (":sst2", "sst2 None"), (":test", "None test"), (":sst2:test", "sst2 test")],
)
def test_hub_names_choose_the_config_and_the_split(monkeypatch, name, asked):
    def load_dataset(repository, config, *, split, streaming):
        return datasets.Dataset.from_dict({"text": [f"{repository} {config} {split} {streaming}"]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets, "get_dataset_config_names", lambda repository: ["sst2"])
    assert read(Path(f"hf:owner/name{name}")) == [Record(f"owner/name {asked} True")]


def test_a_hub_failure_or_a_missing_extra_is_explained(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(ManyheadsError, match=r"hf:owner/name \(no network\)"):
        read(Path("hf:owner/name"))
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ManyheadsError, match=r"manyheads\[data\]"):
        read(Path("hf:owner/name"))


def test_real_corpora(test_data):
    book, reviews, chats = (
        test_data / "data" / name for name in ("wikitext2/valid.txt", "sst2/dev.tsv", "chat/ultrachat.jsonl")
    )
    assert "".join(record.text for record in read(book)) == book.read_text("utf-8")
    assert [f"{r.text}\t{r.label}" for r in read(reviews)] == reviews.read_text("utf-8").splitlines()[1:]
    assert [list(r.messages) for r in read(chats)] == [
        json.loads(line)["messages"] for line in chats.read_bytes().splitlines()
    ]


def notes_on(data, **options):
    notes = []
    list(read_records(data, notes=notes, **options))
    return " ".join(notes)


def test_whatever_goes_unused_is_named(file, tmp_path):
    assert notes_on(file("a.csv", "text,label\na,1\n")) == ""
    assert "Not used: 'id', 'meta.url'" in notes_on([{"id": 1, "text": "a", "meta": {"url": "b"}}])
    assert "Not used: 'late'" in notes_on([{"text": "a"}, {"text": "b", "late": 1}])
    assert "'lable' as the label" in notes_on([{"text": "a", "lable": 1}])
    assert "skipped: 2, the first at data[1]" in notes_on(["a", " ", None])
    assert "NFD" in notes_on(["cafe\u0301"])
    assert "no-break" in notes_on(["one two three four".replace(" ", "\xa0")])
    assert "no name" in notes_on(file("a.csv", ",text\n0,a\n"))
    assert "a.csv line 3" in notes_on(file("a.csv", "Our survey\n\ntext,label\na,1\n"))
    assert "'version'" in notes_on(file("a.json", '{"version": 1, "data": [{"text": "a"}]}'))
    assert "give --column" in notes_on(file("a.txt", "text\tlabel\na\t1\n"))
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "b.docx").write_text("b")
    assert "not read: 'b.docx'" in notes_on(tmp_path)


def test_the_encoding_is_noted_and_can_be_overruled(file):
    text = "Ez a film gyönyörű, és a szereplők is kitűnőek voltak."
    assert "read as cp1250" in notes_on(file("a.txt", text.encode("cp1250")))
    path = file("a.csv", f"text\n{text}\n".encode("cp852"))
    assert list(read_records(path, encoding="cp852")) == [Record(text)]
    with pytest.raises(ManyheadsError, match=r"line 2 .*not utf-8.*--encoding"):
        list(read_records(path, encoding="utf-8"))
    for name in ("klingon", "base64", ""):
        with pytest.raises(ManyheadsError, match="not a text encoding"):
            list(read_records(path, encoding=name))


@pytest.mark.parametrize("convert", [list, numpy.array, torch.tensor, str, lambda ids: str(numpy.array(ids))])
def test_tokenized_rows_lose_only_their_padding(convert):
    batch = {"input_ids": [[0, 5, 6], [7, 8, 9]], "attention_mask": [[0, 1, 1], [1, 1, 1]]}
    rows = [{name: convert(cells[index]) for name, cells in batch.items()} for index in range(2)]
    tensors = {name: torch.tensor(cells) for name, cells in batch.items()}
    assert read(rows) == read([tensors]) == [Record(ids=(5, 6)), Record(ids=(7, 8, 9))]
