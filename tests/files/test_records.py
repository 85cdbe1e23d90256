import json
import sys
from itertools import islice
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.records import Columns, Record, read_records

CHAT = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"})


def read(data, **columns):
    return list(read_records(data, Columns(**columns)))


@given(st.text("aé東 \t,\n\u2028\x0c").filter(str.strip))
def test_the_lines_of_plain_text_join_to_give_it_back(file, text):
    records = read(file("a.txt", text))
    assert "".join(record.text for record in records) == text
    assert all(record.running and "\n" not in record.text[:-1] for record in records)


@pytest.mark.parametrize(
    "text", ["Question, then answer it\nNext, go\n", "[1] A note\n", "text\nmore\n", "{a}\n"]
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
    for data in (train, train.with_format("numpy"), train.to_iterable_dataset(), splits, tmp_path):
        assert read(data) == [Record("a", label="1"), Record("b")]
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
