"""Real configs, against values that were worked out apart from this code."""

import json

import pytest

NAMES = """
    chatglm3-6b deepseek-v3 falcon-40b falcon-40b-legacy falcon-7b-legacy gemma-2-9b gemma-3-1b gemma-3-27b
    gemma-7b gpt-oss-20b llama-2-70b llama-2-7b llama-3.1-8b mistral-7b-v0.1 mpt-7b nemotron-h-56b
    openelm-270m qwen2.5-0.5b qwen2.5-7b qwen3-4b qwen3-next-80b-a3b starcoder-1layer t5-small whisper-small
"""


@pytest.fixture
def configs(test_data):
    return test_data / "data" / "configs"


@pytest.fixture
def expected(configs):
    return json.loads((configs / "expected.json").read_text())["models"]


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize("context", [100, 200_000])
def test_a_published_config_gives_its_known_values(cli, configs, expected, name, context):
    want = expected[name]
    got = cli("calc", configs / f"{name}.json", "--context", context, "--batch", 3, "--json").json
    layers = [layer for layer in got["layers"] if not layer["name"].startswith(("enc", "cross"))]
    windowed = [layer for layer in layers if layer["window"]]
    kv_heads = want["kv_heads"] if isinstance(want["kv_heads"], list) else [want["kv_heads"]] * len(layers)
    growing = want["bytes_per_token_past_window"]
    capped = (want["bytes_per_token"] - growing) * min(context, want["window"] or context)

    assert got["d_head"] == want["head_dim"]
    assert got["cache_bytes_per_token"] == want["bytes_per_token"]
    assert got["cache_bytes_per_token_past_window"] == growing
    assert got["cache_bytes"] == 3 * (growing * context + capped)
    assert got["cache_bytes_uncapped"] == 3 * context * want["bytes_per_token"]
    assert got["cross_cache_bytes_per_token"] == want.get("cross_bytes_per_encoder_token", 0)
    assert len(layers) == want["kv_layers"]
    assert [layer["kv_heads"] for layer in layers] == kv_heads
    assert [layer["window"] for layer in windowed] == [want["window"]] * want["windowed_layers"]
    cap = sum(layer["window"] * layer["cache_bytes_per_token"] for layer in windowed)
    assert cap == (want["windowed_cap_bytes"] or 0)


@pytest.mark.parametrize("name", NAMES.split())
def test_its_tables_fit_80_columns_without_folding(cli, configs, monkeypatch, name):
    def printed(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        return cli("calc", configs / f"{name}.json", "--memory", "24GiB").out

    assert "Side by side" in printed(80)
    assert printed(80) == printed(200)


def test_whispers_cross_cache_is_fixed_and_counts_against_memory(cli, configs, expected):
    want = expected["whisper-small"]
    memory = want["cross_fixed_bytes"] + 10 * want["bytes_per_token"]
    got = cli("calc", configs / "whisper-small.json", "--memory", memory, "--json").json
    assert got["cross_cache_bytes"] == want["cross_fixed_bytes"]
    assert got["max_context"] == 10


def test_latent_attention_stands_beside_its_expanded_form(cli, configs, expected):
    designs = cli("calc", configs / "deepseek-v3.json", "--json").json["designs"]
    sizes = {design["name"]: design["cache_bytes_per_token"] for design in designs}
    assert [design["name"] for design in designs if design["current"]] == ["latent"]
    assert sizes["MHA"] == expected["deepseek-v3"]["bytes_per_token_if_expanded"]


def test_windowed_layers_are_printed_capped_and_uncapped(cli, configs):
    lines = cli("calc", configs / "mistral-7b-v0.1.json", "--context", "32k").out.splitlines()
    assert any("capped by the windows" in line and "512 MiB" in line for line in lines)
    assert any("uncapped" in line and "4 GiB" in line for line in lines)
