import gzip
import json
from unittest import mock

import pytest

from manyheads.files.config import SIZE_LIMIT, read_config

CONFIG = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "_name_or_path": "café"}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode("cp1252"),
        gzip.compress(TEXT.encode()),
    ],
    ids=["bom", "utf-16", "windows", "gzip"],
)
def test_any_common_encoding_reads_the_same(path, content):
    path.write_bytes(content)
    assert read_config(path) == read_config(path.parent) == CONFIG


def test_a_bare_infinity_is_read(path):
    path.write_text('{"time_step_limit": [0.0, Infinity]}')
    assert read_config(path) == {"time_step_limit": [0.0, float("inf")]}


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def test_the_limits_themselves_are_allowed(path):
    path.write_text(nested(64).ljust(SIZE_LIMIT))
    assert list(read_config(path)) == ["a"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: "", "not JSON at line 1"),
        (lambda: '{\n"n_head": 12,\n', "not JSON at line 3"),
        (lambda: "[1]", "JSON object"),
        (lambda: nested(65), "64 deep"),
        (lambda: "[" * 100_000, "64 deep"),
        (lambda: "{}".ljust(SIZE_LIMIT + 1), "16 MiB"),
        (lambda: '{"n_head": ' + "9" * 5000 + "}", "digits"),
    ],
)
def test_a_bad_file_is_refused(cli, path, make, words):
    path.write_text(make())
    assert words in cli("calc", path).error


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gone.json", "does not exist"),
        ("./gone", "does not exist"),
        (".", "holds no config.json"),
        ("", "not a model"),
    ],
)
def test_a_missing_path_is_not_looked_for_on_the_hub(cli, name, words):
    with mock.patch("huggingface_hub.hf_hub_download") as download:
        assert words in cli("calc", name).error
    download.assert_not_called()


def test_a_hub_name_fetches_only_the_config(cli, path):
    path.write_text(TEXT, encoding="utf-8")
    with mock.patch("huggingface_hub.hf_hub_download", return_value=str(path)) as download:
        assert cli("calc", "someone/model", "--json").json["cache_bytes_per_token"] == 36_864
    download.assert_called_once_with("someone/model", "config.json", subfolder=None, revision=None)


def test_an_adapter_is_counted_as_its_base(cli, path, tmp_path):
    path.write_text(TEXT, encoding="utf-8")
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(tmp_path)})
    )
    result = cli("calc", "adapter", "--json").json
    assert result["cache_bytes_per_token"] == 36_864
    assert "adapter" in result["notes"][0]
    assert "--revision is for" in cli("calc", "adapter", "--revision", "main").error
