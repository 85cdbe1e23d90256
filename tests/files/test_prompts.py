import json

import pytest

from manyheads.errors import ManyheadsError
from manyheads.files.prompts import Prompt, read_prompts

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
        ('{"prompt": "a", "answer": "b"}', "has no field 'wrong'"),
        ('{"prompt": "", "answer": "b", "wrong": "c"}', "'prompt' is empty"),
        ('{"prompt": "a", "answer": ["b"], "wrong": "c"}', "holds a list"),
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
