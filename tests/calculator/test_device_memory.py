"""`calc --device-memory`, against real models' parameters, published sizes and llama.cpp's own files."""

import json
import shlex
import subprocess
import sys

import gguf
import pytest
from safetensors.torch import load_file

import manyheads
from manyheads.api.calc import calc
from manyheads.errors import ManyheadsError

from support import llama_cpp
from support.tiny import tiny_folder, tiny_model

GIB = 2**30


@pytest.fixture
def configs(test_data):
    return test_data / "data" / "configs"


@pytest.fixture
def sharded(tmp_path, configs):
    """Llama-3.1-8B's config and index, without its weights."""
    folder = tmp_path / "llama"
    folder.mkdir()
    (folder / "config.json").write_bytes((configs / "llama-3.1-8b.json").read_bytes())
    (folder / "model.safetensors.index.json").write_text('{"metadata": {"total_size": 16060522496}}')
    return folder


# The models' published parameter counts, and the sizes of their published quantised files.
@pytest.mark.parametrize(
    ("name", "weights", "size", "within"),
    [
        ("llama-3.1-8b", None, 2 * 8_030_261_248, 0),
        ("qwen2.5-0.5b", "bf16", 2 * 494_032_768, 0),  # tied embeddings
        ("gemma-3-27b", None, 2 * 27.4e9, 0.002),  # with its vision tower
        ("deepseek-v3", "bf16", 2 * 671e9, 0.001),  # with all experts
        ("gpt-oss-20b", None, 13.8e9, 0.005),  # whose experts are stored in 4 bits
        ("llama-3.1-8b", "fp8", 9.08e9, 0.002),
        ("llama-3.1-8b", "int4", 5.73e9, 0.002),
        ("llama-3.1-8b", "q8_0", 8.54e9, 0.002),
        ("llama-3.1-8b", "q4_k_m", 4.92e9, 0.002),
    ],
)
def test_a_published_config_gives_the_published_size(configs, name, weights, size, within):
    result = calc(configs / f"{name}.json", device_memory="16GiB", weights=weights)
    assert result.weight_bytes == pytest.approx(size, rel=within, abs=0)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "t5"])
def test_a_folder_its_shards_and_a_loaded_model_give_the_models_parameters(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    for given in (model, tmp_path / "whole", tmp_path / "sharded"):
        assert calc(given, weights="bf16").weight_bytes == 2 * model.num_parameters()


def test_an_edited_checkpoint_has_fewer_weights_and_no_server_that_cannot_load_it(tmp_path):
    edited = manyheads.prune(
        tiny_folder(tmp_path / "source", "gpt2"), remove_heads="L0H1", fit="none", context=16
    )
    edited.save(tmp_path / "out")
    result = calc(tmp_path / "out", device_memory="1GiB")
    assert result.weight_bytes == 2 * edited.model.num_parameters()
    assert not any("llama-server" in str(option["command"]) for option in result.options)


def test_what_cannot_be_counted_is_refused_and_the_advice_mends_it(cli, configs, tmp_path):
    assert "no numbers" in cli("calc", "--d-model", 64, "--heads", 2, "--device-memory", "1GiB").error
    assert "q4_k_m" in cli("calc", configs / "llama-2-7b.json", "--weights", "q3").error
    folder = tiny_folder(tmp_path / "model", "llama")
    numbers = sum(tensor.numel() for tensor in load_file(folder / "model.safetensors").values())
    config = json.loads((folder / "config.json").read_text())
    with pytest.raises(ManyheadsError, match="lacks vocab_size"):
        calc({name: value for name, value in config.items() if name != "vocab_size"}, weights="bf16")
    for change, size in (
        ({"model_type": "novel"}, 2),
        ({"quantization_config": {"quant_method": "novel"}}, 4),
    ):
        with pytest.raises(ManyheadsError, match=r"novel.*give the checkpoint's folder"):
            calc(config | change, device_memory="1GiB")
        (folder / "config.json").write_text(json.dumps(config | change))
        assert calc(folder, device_memory="1GiB").weight_bytes == size * numbers


@pytest.mark.parametrize("kind", ["q8_0", "q4_k_m"])
def test_llama_cpps_types_give_the_bytes_that_llama_quantize_writes(cli, tmp_path, kind):
    llama_cpp.require("llama-quantize")
    shape = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 96, "num_hidden_layers": 8}
    folder = tiny_folder(tmp_path / "model", "llama", **shape, tie_word_embeddings=kind == "q4_k_m")
    result = calc("model", device_memory="1GiB", weights=kind)
    export, quantise, _ = map(shlex.split, result.options[0]["command"].split(" && "))
    assert cli(*export[1:]).status == 0
    llama_cpp.run(*quantise, 1)
    written = sum(tensor.n_bytes for tensor in gguf.GGUFReader(quantise[2]).tensors)
    assert result.weight_bytes == calc(folder.with_suffix(".gguf"), weights=kind).weight_bytes == written

    from_file = calc(quantise[2], device_memory="1GiB")
    assert from_file.weight_bytes == written
    assert all(option["command"].startswith(f"llama-server -m {quantise[2]}") for option in from_file.options)


def test_four_users_at_32k_get_each_way_to_fit_with_its_command(cli, sharded):
    asked = "calc", "llama", "--context", "32k", "--batch", 4, "--device-memory", "24GiB"
    result = cli(*asked, "--json").json
    assert (result["weight_bytes"], result["fits"]) == (16_060_522_496, False)
    assert [
        (option["name"], option["cache_bytes"] / GIB, option["fits"]) for option in result["options"]
    ] == [
        ("vLLM, 16-bit cache", 16, False),
        ("vLLM, fp8 cache", 8, True),
        ("llama.cpp, 16-bit cache", 16, False),
        ("llama.cpp, q8_0 cache", 8.5, True),
        ("llama.cpp, q4_0 cache", 4.5, True),
        ("window, 50% of the cache", 8, True),
        ("vLLM, 16-bit cache, fewer users: 2", 8, True),
        ("vLLM, 16-bit cache, shorter context: 18,432", 9, True),
    ]
    printed = cli(*asked).out
    assert "It does not fit" in printed
    assert "vllm serve llama --max-model-len 32768 --max-num-seqs 4 --kv-cache-dtype fp8" in printed
    assert "llama-server -m llama.gguf -c 131072 -np 4 -ctk q8_0 -ctv q8_0" in printed
    assert "manyheads window llama --cache 50% --context 32768 -o llama-windowed" in printed
    assert (
        calc(sharded, context="32k", batch=4, device_memory="18GiB")
        .options[5]["name"]
        .startswith("window, 19%")
    )


def test_it_says_plainly_when_nothing_fits(cli, sharded):
    assert (
        "Nothing fits: the weights alone take 14.96 GiB"
        in cli("calc", sharded, "--device-memory", "8GiB").out
    )
    assert not any(option["fits"] for option in calc(sharded, device_memory="8GiB").options)


def test_llama_cpp_keeps_every_token_where_all_layers_slide(configs):
    options = calc(configs / "mistral-7b-v0.1.json", context="32k", device_memory="24GiB").options
    sizes = {option["name"]: option["cache_bytes"] for option in options}
    assert (sizes["vLLM, 16-bit cache"], sizes["llama.cpp, 16-bit cache"]) == (GIB // 2, 4 * GIB)


def test_an_index_is_counted_without_torch(sharded):
    script = """if True:
        import sys
        from manyheads.cli.app import run
        assert run(["calc", sys.argv[1], "--device-memory", "24GiB"]) == 0
        sys.exit("torch" in sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", script, sharded], capture_output=True).returncode == 0


@pytest.mark.hub
def test_a_model_on_the_hub_has_the_parameters_of_its_file():
    assert calc("HuggingFaceTB/SmolLM2-135M-Instruct", device_memory="1GiB").weight_bytes == 2 * 134_515_008
