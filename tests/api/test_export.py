import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import gguf
import pytest

import manyheads

from support import llama_cpp
from support.tiny import prose, tiny_folder, tiny_model, tiny_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_command_ends_with_a_line_that_runs_the_file(cli):
    llama_cpp.require()
    tiny_folder("tiny", "llama")
    outcome = cli("export", "tiny", "--to", "gguf", "-o", "my models/it's.gguf")
    assert (outcome.status, outcome.err) == (0, "")
    line = shlex.split(outcome.out.splitlines()[-1])
    assert "Once upon a time" in llama_cpp.run(*line, "-t", 1).stdout


def test_without_llama_cpp_the_file_is_read_back(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    tiny_folder("tiny", "qwen3")
    result = cli("export", "tiny", "--to", "gguf", "-o", "tiny.gguf", "--precision", "q8_0", "--json").json
    assert (result["path"], result["architecture"], result["checked"]) == ("tiny.gguf", "qwen3", None)
    assert result["bytes"] == Path("tiny.gguf").stat().st_size
    assert "only read back" in result["notes"][-1]
    assert gguf.GGUFReader("tiny.gguf").fields["qwen3.attention.key_length"].contents() == 12


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--to gguf -o model.bin", ".gguf"),
        ("--to gguf -o earlier.gguf", "--overwrite"),
        ("--to onnx -o model.onnx", "folder"),
        ("--to onnx -o out --precision q8_0", "f32"),
        ("--to onnx -o source --overwrite", "source"),
    ],
)
def test_a_bad_output_is_refused_before_the_model_loads(cli, arguments, named):
    Path("source").mkdir()
    Path("earlier.gguf").write_bytes(b"earlier")
    assert named in cli("export", "source", *arguments.split()).error
    assert Path("earlier.gguf").read_bytes() == b"earlier"


def test_without_onnxruntime_the_error_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'manyheads[onnx]'" in cli("export", "model", "--to", "onnx", "-o", "out").error


def test_the_example_goes_from_a_name_to_a_chat(tmp_path, monkeypatch, capfd):
    llama_cpp.require("llama-cli")
    monkeypatch.chdir(tmp_path)
    folder = tiny_folder(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama")
    llama_cpp.writing_letters_only(tiny_model("llama"), tiny_tokenizer("llama")).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}\n{% endfor %}")
    monkeypatch.setattr(manyheads, "prune", partial(manyheads.prune, tokens=128, context=32))
    monkeypatch.setattr(sys, "argv", ["example", "Why?"])
    runpy.run_path(str(EXAMPLES / "chat_in_llama_cpp.py"))
    printed = capfd.readouterr().out
    assert re.search("^[67] of 8 heads", printed, re.M)
    assert "Generation:" in printed  # llama-cli's line of timings


def test_the_example_goes_from_a_csv_to_a_classifier(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tiny_folder(
        folder, "distilbert", "ForSequenceClassification", num_hidden_layers=1, id2label={0: "NO", 1: "YES"}
    )
    rows = [f"{' '.join(re.findall('[a-z]+', text)[:9])},{len(text) % 2}" for text in prose()]
    Path("reviews.csv").write_text("\n".join(["text,label", *rows]))
    monkeypatch.setattr(sys, "argv", ["example", "reviews.csv"])
    runpy.run_path(str(EXAMPLES / "classifier_in_onnx.py"))
    assert re.search("^(NO|YES): A warm", capsys.readouterr().out, re.M)
