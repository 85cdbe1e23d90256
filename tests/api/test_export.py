import shlex
import sys
from pathlib import Path

import gguf
import pytest

from support import llama_cpp
from support.tiny import tiny_folder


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
