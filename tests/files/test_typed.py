import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.config import read_config
from manyheads.files.text.records import read_records
from manyheads.files.text.typed import strict_json


def texts(path):
    return [record.text for record in read_records(path)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '// exported\n[\n  {"text": "a // b,]",}, // "first\n  {"text": "c"},\n]\n// end'),
        ("a.jsonl", '```json\n{"text": "a // b,]"}\n{"text": "c", // last\n}\n```\n\n'),
        ("a.jsonl", '{"text": "a // b,]"}\n// ' + "long " * 30_000 + '\n{"text": "c"}\n'),
        ("a.csv", '```csv\ntext,id\n"a // b,]",1\nc,2\n```'),
        ("a.csv", 'text,id\n"a // b,]\0",1\nc\0\0\0,2\n'),
    ],
    ids=["comments", "fenced", "long comment", "fenced table", "padded"],
)
def test_a_typed_or_pasted_file_reads_as_a_clean_one(file, name, content):
    assert texts(file(name, content)) == ["a // b,]", "c"]


def test_a_fence_inside_a_cell_or_in_prose_is_text(file):
    assert texts(file("a.csv", '```\ntext,id\n"run\n```\n\nls",1\n```\n')) == ["run\n```\n\nls"]
    assert "".join(texts(file("a.md", "```\nls\n```\n"))) == "```\nls\n```\n"


def test_an_error_after_comments_names_the_files_own_line(file):
    with pytest.raises(ManyheadsError, match="line 4 is not valid JSON"):
        texts(file("a.jsonl", '```\n// note\n{"text": "a",}\n{"text" "b"}\n```\n'))


def test_a_pasted_config(file):
    assert read_config(file("config.json", '```json\n// mine\n{"n_head": 2,\n}\n```')) == {"n_head": 2}


@given(
    st.recursive(
        st.text('/,]}"\\\n a'), lambda inner: st.lists(inner) | st.dictionaries(st.text("/,}"), inner)
    )
)
def test_strict_json_stays_as_it_is(value):
    text = json.dumps(value, indent=1)
    assert strict_json(text) == text
