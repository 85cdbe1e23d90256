import json
from pathlib import Path

import pandas
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.text.prompts import read_prompts
from manyheads.files.text.records import Columns, Record, read_records

FAULTS = Path(__file__).parents[1] / "faults"


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def sharegpt(question, answer):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]


def parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


SHAPES = {
    "messages": lambda q, a: {"messages": [user(q), assistant(a)]},
    "other key": lambda q, a: {"source": "an export", "turns": [user(q), assistant(a)]},
    "parts": lambda q, a: {"messages": [user(parts(q)), assistant(parts(a))]},
    "sharegpt": lambda q, a: {"id": "x", "conversations": sharegpt(q, a)},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "dolly": lambda q, a: {"instruction": q, "context": "", "response": a, "kind": "open"},
    "standard": lambda q, a: {"prompt": q, "completion": a},
    "orca": lambda q, a: {"system_prompt": "", "question": q, "response": a},
    "roles": lambda q, a: {"user": q, "assistant": a},
    "misspelt": lambda q, a: {"prompt": q, "completions": a},
    "conversational": lambda q, a: {"prompt": [user(q)], "completion": [assistant(a)]},
    "preference": lambda q, a: {"prompt": [user(q)], "chosen": [assistant(a)], "rejected": [assistant("no")]},
    "plain preference": lambda q, a: {"question": q, "chosen": a, "rejected": "no"},
    "implicit prompt": lambda q, a: {
        "chosen": [user(q), assistant(a)],
        "rejected": [user(q), assistant("no")],
    },
    "repeated prompt": lambda q, a: {"prompt": q, "chosen": [user(q), assistant(a)], "rejected": [user(q)]},
}
TEXTS = st.text("aé東 ,'\"\n{}[]\\", min_size=1, max_size=8).map(str.strip).filter(bool)


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=5)
@example(exchanges=[("[", "[]")])
@given(exchanges=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_chats_of_every_shape_read_back_from_every_kind_of_file(file, shape, exchanges):
    rows = [SHAPES[shape](*exchange) for exchange in exchanges]
    frame = pandas.DataFrame(rows)
    parquet = file("a.parquet", frame.to_parquet())
    sources = [
        rows,
        parquet,
        file("a.jsonl", "\n".join(map(json.dumps, rows))),
        file("a.csv", frame.to_csv()),
    ]
    if shape != "parts":  # Arrays inside arrays are written as Python calls, and refused.
        sources.append(file("arrays.csv", pandas.read_parquet(parquet).to_csv()))
    for source in sources:
        assert list(read_records(source)) == [Record(messages=(user(q), assistant(a))) for q, a in exchanges]


@pytest.mark.parametrize("name", ["alpaca", "chat-null-first", "chat-under-other-key", "prompt-completion"])
def test_files_that_hold_three_chats(name):
    records = list(read_records(FAULTS / f"{name}.jsonl"))
    assert [[turn["role"] for turn in record.messages] for record in records] == [["user", "assistant"]] * 3


def test_a_null_chat_is_skipped_with_a_note_unless_its_row_has_a_text():
    rows = [{"origin": "x", "text": None, "turns": None}, {"origin": "x", "text": "a", "turns": None}]
    notes = []
    records = list(read_records([*rows, {"origin": "x", "text": None, "turns": [user("b")]}], notes=notes))
    assert records == [Record("a"), Record(messages=(user("b"),))]
    assert "skipped: 1, the first at data[0]" in notes[-1]


def test_alpacas_system_prompt_history_and_input():
    row = {"system": "s", "history": [["q", "a"]], "instruction": "do", "input": "this", "output": "done"}
    [record] = read_records([row])
    system = {"role": "system", "content": "s"}
    assert record.messages == (system, user("q"), assistant("a"), user("do\n\nthis"), assistant("done"))


def test_the_rejected_reply_and_images_are_named_as_unused_and_a_flag_chooses_it():
    row = {"chosen": [user([{"type": "image"}, *parts("Hi")])], "rejected": [user("no")]}
    notes = []
    assert list(read_records([row], notes=notes)) == [Record(messages=(user("Hi"),))]
    assert "Not used: 'rejected'" in notes[0]
    assert "'image'" in notes[1]
    assert list(read_records([row], Columns("rejected"))) == [Record(messages=(user("no"),))]


def test_a_file_of_one_chat_with_tools(file):
    row = {"messages": [user("Hi")], "tools": [{"name": "add"}]}
    assert list(read_records(file("a.json", json.dumps(row)))) == [
        Record(messages=(user("Hi"),), tools=({"name": "add"},))
    ]


def test_a_chat_that_was_cut_off_in_its_cell_is_refused():
    with pytest.raises(ManyheadsError, match=r"data\[0\]: the messages cannot be read"):
        list(read_records([{"messages": str([user("Hi")])[:-4]}]))


def test_each_line_may_be_a_bare_list_of_turns_or_of_ids(file):
    turns = [user("Hi") | {"name": "Ann"}, assistant("Hello")]
    path = file("a.jsonl", f"{json.dumps(turns)}\n[1, 2]\n")
    assert list(read_records(path)) == [Record(messages=tuple(turns)), Record(ids=(1, 2))]


def test_a_written_chat_is_one_even_after_a_text_or_an_empty_list():
    chat = Record(messages=(user("Hi"),))
    assert list(read_records([{"text": "a"}, {"text": str([user("Hi")])}])) == [Record("a"), chat]
    rows = [{"prompt": "removed", "messages": "[]"}, {"prompt": "kept", "messages": str([user("Hi")])}]
    assert list(read_records(rows)) == [chat]


@pytest.mark.parametrize("role", ["User:", "user.", "\uff55\uff53\uff45\uff52"])
def test_a_role_may_be_typed_loosely(role):
    assert list(read_records([[{"role": role, "content": "Hi"}]])) == [Record(messages=(user("Hi"),))]


def test_no_break_spaces_in_a_chat_prompt_get_a_note():
    [prompt] = read_prompts([{"messages": [user("one\xa0two\xa0three\xa0four")], "answer": "five"}])
    assert "no-break" in prompt.notes[0]
