import json

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.text.prompts import Mark, Prompt, read_prompts

ROWS = [
    {"prompt": "France, capital:", "answer": " Paris", "wrong": " Rome", "corrupt": "Italy, capital:"},
    {"prompt": "1+1=", "answer": 2, "wrong": 3},
]
PROMPTS = [Prompt("France, capital:", " Paris", " Rome", "Italy, capital:"), Prompt("1+1=", "2", "3")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        (
            "a.csv",
            'Prompt,Answer,Wrong,Corrupt\n"France, capital:", Paris, Rome,"Italy, capital:"\n1+1=,2,3,\n',
        ),
        (
            "a.csv",
            'prompt, answer, wrong, corrupt\n"France, capital:",  Paris,  Rome, '
            '"Italy, capital:"\n1+1=, 2, 3',
        ),
    ],
)
def test_answers_keep_their_leading_spaces(file, name, content):
    assert read_prompts(file(name, content)) == read_prompts(ROWS) == PROMPTS


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('{"prompt": "a", "wrong": "b"}', "has no field 'answer'"),
        ('{"prompt": "a", "answer": "b", "wrongs": "c"}', "'wrongs' and no 'wrong'"),
        ('{"prompt": "a", "answer": "b", "marks": ["a"]}', "gives names to words"),
        ('{"prompt": "a", "answer": "b", "marks": {"S": 3}}', "the mark 'S' is 3"),
        ('{"prompt": "a", "answer": "b", "marks": {"S": ["a", 0]}}', "counted from 1"),
        ('{"prompt": "a", "answer": "b", "marks": {"END": "a"}}', "always the last token"),
        ('{"prompt": "", "answer": "b", "wrong": "c"}', "'prompt' is empty"),
        ('{"prompt": "a", "answer": [["b"]], "wrong": "c"}', "holds a list"),
        ('{"prompt": "a", "answer": [], "wrong": "c"}', "is empty"),
        ('{"prompt": "a", "answer": ["b", "c"], "wrong": ["c"]}', "are both 'c'"),
        ('{"prompt": "a", "corrupted": "d", "answer": "b", "wrong": "c"}', "'corrupted' and no 'corrupt'"),
        ('{"prompt": "a", "messages": [], "answer": "b", "wrong": "c"}', "keep one"),
        ('{"prompt": "a", "answer": "b", "wrong": "b"}', "are both 'b'"),
        ('"a"', "has no field 'prompt'"),
        ('{"prompt": ', "not valid JSON"),
    ],
)
def test_a_malformed_line_is_refused_by_its_number(file, second, cause):
    with pytest.raises(ManyheadsError, match=f"line 2.*{cause}"):
        read_prompts(file("a.jsonl", f"{json.dumps(ROWS[0])}\n{second}"))


@pytest.mark.parametrize("source", [[], "a.jsonl", ROWS[0]])
def test_other_sources_are_refused(source):
    with pytest.raises(ManyheadsError, match="prompt, answer and wrong"):
        read_prompts(source)


def test_a_column_that_goes_unused_is_named(file):
    [prompt] = read_prompts(file("a.csv", "prompt,answer,wrong,template\na,b,c,ABBA\n"))
    assert "'template'" in prompt.notes[0]


WORDS = st.text("abcé東,\"' ", min_size=1, max_size=5).map(lambda text: f"x{text}")
CHATS = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": WORDS}), min_size=1, max_size=2)


@settings(max_examples=15)
@given(prompt=WORDS | CHATS, answers=st.lists(WORDS, min_size=2, max_size=4, unique=True))
def test_lists_and_chats_are_read_back_from_every_form(tmp_path_factory, prompt, answers):
    rows = [
        {"prompt": prompt, "answer": answers[1:], "wrong": answers[0], "marks": {"A": "x", "B": ["x", 2]}}
    ]
    form = prompt if isinstance(prompt, str) else tuple(prompt)
    expected = [Prompt(form, tuple(answers[1:]), answers[0], marks=(Mark("A", "x", 1), Mark("B", "x", 2)))]
    folder, frame = tmp_path_factory.mktemp("prompts"), pandas.DataFrame(rows)
    frame.to_csv(folder / "a.csv", index=False)
    frame.to_json(folder / "a.jsonl", orient="records", lines=True)
    for source in (rows, frame, folder / "a.csv", folder / "a.jsonl"):
        assert read_prompts(source) == expected
