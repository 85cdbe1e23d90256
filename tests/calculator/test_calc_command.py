import json
import subprocess
import sys

import pytest

from manyheads.api.calc import calc
from manyheads.errors import ManyheadsError

NUMBERS = ("--d-model", 4096, "--heads", 32, "--kv-heads", 8, "--layers", 32)
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 8192,
}


def test_numbers_give_the_figures_worked_out_by_hand(cli):
    got = cli("calc", *NUMBERS, "--context", "8k", "--batch", 2, "--json").json
    assert got["format_version"] == 1
    assert got["d_head"] == 128
    assert got["attention_parameters_per_layer"] == 2 * 4096 * 4096 + 2 * 4096 * 1024
    assert got["flops_per_token"] == 32 * (2 * 41_943_040 + 4 * 4096 * 8192)
    assert got["cache_bytes_per_token"] == 128 * 1024
    assert got["cache_bytes"] == 2 * 1024**3
    assert got["layers"][0]["projections"] == {
        "W_Q": {"per_head": [4096, 128], "fused": [4096, 4096]},
        "W_K": {"per_head": [4096, 128], "fused": [4096, 1024]},
        "W_V": {"per_head": [4096, 128], "fused": [4096, 1024]},
        "W_O": {"per_head": [128, 4096], "fused": [4096, 4096]},
    }
    assert got["warnings"] == []


def test_every_design_stands_side_by_side():
    designs = calc(d_model=768, heads=12, kv_heads=4).to_dict()["designs"]
    assert [(design["name"], design["kv_heads"], design["current"]) for design in designs] == [
        ("one wide head", 1, False),
        ("MHA", 12, False),
        ("GQA-6", 6, False),
        ("GQA-4", 4, True),
        ("GQA-3", 3, False),
        ("GQA-2", 2, False),
        ("MQA", 1, False),
    ]
    wide, mha, *_, mqa = designs
    assert (wide["d_head"], mha["d_head"]) == (768, 64)
    for same in ("attention_parameters", "flops_per_token", "cache_bytes"):
        assert wide[same] == mha[same]
    assert mha["cache_bytes"] == 12 * mqa["cache_bytes"]
    assert mha["crossover_context"] == 2 * 768


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        ("fp32", 256),
        ("BF16", 128),
        ("float16", 128),
        ("fp8", 64),
        ("int8", 64),
        ("int4", 32),
        ("4-bit", 32),
        ("q8_0", 68),
        ("Q4_0", 36),
    ],
)
def test_dtypes(cli, dtype, size):
    assert cli("calc", *NUMBERS, "--dtype", dtype, "--json").json["cache_bytes_per_token"] == size * 1024


def test_memory_says_what_context_and_batch_fit(cli):
    arguments = ("calc", *NUMBERS, "--context", "8k", "--batch", 4, "--memory", "24GiB")
    got = cli(*arguments, "--json").json
    assert (got["max_context"], got["max_batch"]) == (49_152, 24)
    assert ["GQA-8", "*", "49,152", "24"] in [line.split() for line in cli(*arguments).out.splitlines()]


def test_the_table_shows_shapes_and_sizes(cli):
    out = cli("calc", *NUMBERS, "--context", "8k").out
    for text in (
        "4096 x 128",
        "4096 x 1024",
        "4096 x 6144",
        "41,943,040",
        "128 KiB",
        "1 GiB",
        "one wide head",
    ):
        assert text in out


def test_narrow_heads_and_a_context_past_the_models_get_a_warning(cli):
    assert "very narrow" in cli("calc", "--d-model", 512, "--heads", 64).out
    assert "narrow" not in cli("calc", "--d-model", 512, "--heads", 8).out
    assert "multiples of 32" in calc(d_model=640, heads=8, dtype="q8_0").warnings[0]
    assert "8,192 positions" in calc(LLAMA, context=8193).warnings[0]


def test_the_largest_sizes_are_exact_integers(cli):
    arguments = ("--d-model", 999_999, "--heads", 3, "--layers", 10_000, "--context", 10**9, "--batch", 999)
    assert cli("calc", *arguments, "--json").json["cache_bytes"] == 4 * 999_999 * 10**13 * 999


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "--d-model and --heads"),
        ("--heads 8", "--d-model and --heads"),
        ("--d-model 768 --heads 10", "use 8 or 12 heads"),
        ("--d-model 768 --heads 12 --kv-heads 5", "use 4 or 6 KV heads"),
        ("--d-model 768 --heads 0", "heads takes a whole number"),
        ("--d-model 768 --heads 12 --layers 10001", "limit of 10,000"),
        ("--d-model 768 --heads 12 --context 1000000001", "limit of 1,000,000,000"),
        ("--d-model 768 --heads 12 --batch -1", "batch takes"),
        ("--d-model 768 --heads 12 --dtype fp7", "fp32, bf16"),
        ("--d-model 768 --heads 12 --memory lots", "24GiB"),
        ("--d-model 768 --heads 12 --source-context 5", "cross-attention"),
    ],
)
def test_bad_numbers_are_refused_with_the_remedy(cli, arguments, words):
    assert words in cli("calc", *arguments.split()).error


def test_numbers_change_a_models_own():
    assert calc(LLAMA, kv_heads=1).cache_bytes_per_token == 16 * 1024
    assert calc(LLAMA, layers=8).cache_bytes_per_token == 32 * 1024
    assert calc(LLAMA, heads=64).d_head == 64
    assert calc(LLAMA | {"head_dim": 96}, heads=64).d_head == 96
    with pytest.raises(ManyheadsError, match="use 4 or 8 KV heads"):
        calc(LLAMA, kv_heads=5)
    with pytest.raises(ManyheadsError, match="only --kv-heads"):
        calc(LLAMA | {"model_type": "gemma2"}, layers=4)


def test_an_encoder_says_that_it_caches_nothing(cli, tmp_path):
    bert = {"model_type": "bert", "hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 12}
    (tmp_path / "config.json").write_text(json.dumps(bert))
    got = cli("calc", ".", "--memory", "1GiB", "--json").json
    assert (got["cache_bytes"], got["crossover_context"], got["max_context"]) == (0, None, None)
    assert got["attention_parameters"] == 12 * 4 * 768**2
    assert "encoder-only model caches nothing" in cli("calc", ".").out


def test_a_state_space_model_has_no_cache_that_grows():
    result = calc({"model_type": "mamba2", "num_heads": 128, "head_dim": 64})
    assert (result.d_head, result.cache_bytes) == (None, 0)
    assert "no attention layers" in result._repr_html_()


def test_a_model_its_config_a_folder_and_a_file_agree(tmp_path):
    import torch
    import transformers

    config = transformers.MistralConfig(num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.MistralModel(config)
    config.save_pretrained(tmp_path)
    want = calc(model, dtype=torch.float32).to_dict()
    assert want["cache_bytes_per_token"] == 2 * 2 * 8 * 128 * 4
    for source in (config, config.to_dict(), tmp_path, str(tmp_path / "config.json")):
        assert calc(source, dtype="fp32").to_dict() == want
    with pytest.raises(ManyheadsError, match="d_model=4096"):
        calc(4096)


def test_whole_numbers_written_with_a_point_read_the_same():
    floats = {name: float(value) if isinstance(value, int) else value for name, value in LLAMA.items()}
    assert json.dumps(calc(floats).to_dict()) == json.dumps(calc(LLAMA).to_dict())


def test_a_notebook_gets_the_same_tables():
    html = calc(LLAMA, memory="24GiB")._repr_html_()
    assert html.count("<table>") == 5
    assert "<td>GQA-8 *</td>" in html


def test_numbers_and_files_import_nothing_heavy(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    script = """if True:
        import sys
        from manyheads.cli.app import run
        assert run(["calc", "--d-model", "768", "--heads", "12"]) == run(["calc", sys.argv[1]]) == 0
        sys.exit(" ".join({"torch", "transformers", "numpy", "huggingface_hub"} & set(sys.modules)) or 0)
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
