"""Each documented limit, reached and just passed, in a process with little memory to spare."""

import json
import sys

import pytest

from support.forked import forked
from support.tiny import tiny_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
MIB = 2**20
CONFIG = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1}


def check(folder, command, limit, words, spare=1024 * MIB):
    status, printed = forked(folder, *command(limit), spare_memory=spare)
    assert status == 0, printed
    status, printed = forked(folder, *command(limit + 1), spare_memory=spare)
    assert status == 2, printed
    assert printed.startswith("error: ")
    assert words in printed


def test_a_configs_size_and_depth(tmp_path):
    def calc(text):
        (tmp_path / "config.json").write_text(text)
        return "calc", "config.json"

    def nested(depth):
        return calc(json.dumps(CONFIG | {"notes": json.loads("[" * (depth - 1) + "]" * (depth - 1))}))

    check(tmp_path, lambda size: calc(json.dumps(CONFIG).ljust(size)), 16 * MIB, "16 MiB", spare=256 * MIB)
    check(tmp_path, nested, 64, "64 deep", spare=256 * MIB)


@pytest.mark.parametrize(("flag", "limit"), [("--layers", 10_000), ("--context", 10**9)])
def test_the_calculators_numbers(tmp_path, flag, limit):
    check(tmp_path, lambda n: ("calc", "--d-model=64", "--heads=1", flag, n), limit, f"{limit:,}", 256 * MIB)


@pytest.mark.parametrize(("family", "auto"), [("llama", None), ("bert", "ForSequenceClassification")])
@pytest.mark.parametrize(
    ("name", "frame"),
    [("data.txt", "{}"), ("data.jsonl", '{{"messages": [{{"role": "user", "content": "{}"}}]}}')],
)
def test_one_record(tmp_path, family, auto, name, frame):
    tiny_folder(tmp_path / "model", family, auto)

    def rank(size):
        text = ("the word " * (size // 9 + 1))[: size - len(frame.format(""))]
        (tmp_path / name).write_text(frame.format(text) + "\n")
        return "rank", "model", "--data", name, "--tokens=64", "--device=cpu"

    check(tmp_path, rank, 64 * MIB, "64 MiB")


def test_the_text_that_the_page_shows(tmp_path):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 4096}
    tiny_folder(tmp_path / "model", "llama", **shape)

    def inspect(tokens):
        return "inspect", "model", "--tokens=64", "--device=cpu", "--text", " the" * (tokens - 1)

    check(tmp_path, inspect, 2048, "limit of 2,048")


def test_work_that_cannot_fit_is_refused_with_a_setting_that_does(tmp_path):
    tiny_folder(tmp_path / "model", "llama", max_position_embeddings=8192)

    def rank(context):
        arguments = "model", "--tokens", context, "--context", context, "--device=cpu"
        return forked(tmp_path, "rank", *arguments, spare_memory=1024 * MIB)

    status, printed = rank(8192)
    assert status == 2
    assert "of memory" in printed
    assert rank(printed.split("try --context ")[1].split()[0].replace(",", ""))[0] == 0
