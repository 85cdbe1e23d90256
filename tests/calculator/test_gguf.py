"""GGUF headers, written by the gguf package, against the configs of the same models."""

import re
from pathlib import Path

import gguf
import pytest

from manyheads.api.calc import calc
from manyheads.errors import ManyheadsError

SHAPE = {"block_count": 6, "embedding_length": 256, "attention.head_count": 4, "attention.head_count_kv": 2}
CONFIG = {"num_hidden_layers": 6, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE = {"attention.key_length": 96, "attention.value_length": 96}


@pytest.fixture
def write(tmp_path):
    def write(architecture, keys, **options):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture, **options)
        writer.add_token_list([f"word {index}" for index in range(10_001)])
        writer.add_token_scores([0.0] * 10_001)
        for key, value in (SHAPE | keys).items():
            add = writer.add_array if isinstance(value, list) else writer.add_uint32
            add(f"{architecture}.{key}", value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return tmp_path / "model.gguf"

    return write


def test_the_stated_width_of_a_head_is_used(cli):
    path = Path(__file__).parents[1] / "faults" / "header-only.gguf"
    assert cli("calc", path, "--json").json["cache_bytes_per_token"] == 163_840


@pytest.mark.parametrize(
    ("architecture", "keys", "config"),
    [
        ("llama", {}, {"model_type": "llama"}),
        ("bert", {"attention.head_count_kv": 4}, {"model_type": "bert", "num_key_value_heads": None}),
        (
            "gemma3",
            WIDE | {"attention.sliding_window": 16},
            {"model_type": "gemma3_text", "head_dim": 96, "sliding_window": 16},
        ),
        (
            "openelm",
            {"attention.head_count": [4, 8] * 3, "attention.head_count_kv": [1, 2] * 3} | WIDE,
            {
                "model_type": "openelm",
                "head_dim": 96,
                "num_query_heads": [4, 8] * 3,
                "num_kv_heads": [1, 2] * 3,
            },
        ),
        (
            "lfm2",
            {"attention.head_count_kv": [0, 0, 2] * 2, "shortconv.l_cache": 3},
            {"model_type": "lfm2", "full_attn_idxs": [2, 5], "conv_L_cache": 3},
        ),
        (
            "qwen3next",
            WIDE | {"ssm.inner_size": 64, "ssm.state_size": 8, "ssm.group_count": 2, "ssm.conv_kernel": 4},
            {
                "model_type": "qwen3_next",
                "head_dim": 96,
                "linear_num_value_heads": 4,
                "linear_value_head_dim": 16,
            }
            | {"linear_key_head_dim": 8, "linear_num_key_heads": 2, "linear_conv_kernel_dim": 4},
        ),
        (
            "minimax-01",
            {"block_count": 16},
            {
                "model_type": "minimax",
                "num_hidden_layers": 16,
                "attn_type_list": [0, 0, 0, 0, 0, 0, 0, 1] * 2,
            },
        ),
        (
            "minimax-01",
            {"attention.recurrent_layers": [True, False] * 3},
            {"model_type": "minimax", "attn_type_list": [0, 1] * 3},
        ),
        (
            "modern-bert",
            {
                "attention.head_count_kv": 4,
                "attention.sliding_window": 16,
                "attention.sliding_window_pattern": 3,
            },
            {"model_type": "modernbert", "num_key_value_heads": None, "local_attention": 16},
        ),
        (
            "deepseek2",
            {"attention.kv_lora_rank": 32, "attention.key_length": 40, "attention.key_length_mla": 24}
            | {"attention.value_length": 32, "attention.value_length_mla": 16, "rope.dimension_count": 8},
            {"model_type": "deepseek_v2", "kv_lora_rank": 32, "q_lora_rank": None, "qk_rope_head_dim": 8}
            | {"qk_nope_head_dim": 16, "v_head_dim": 16},
        ),
    ],
)
def test_a_header_gives_what_the_models_config_gives(write, architecture, keys, config):
    from_header = calc(write(architecture, keys)).to_dict()
    assert from_header | {"notes": []} == calc(CONFIG | config).to_dict() | {"notes": []}


def test_without_the_mla_keys_a_latent_is_cached_expanded(write):
    keys = {"attention.kv_lora_rank": 32, "attention.key_length": 24, "attention.value_length": 16}
    path = write("deepseek2", keys | {"attention.head_count_kv": 4, "rope.dimension_count": 8})
    assert calc(path).cache_bytes_per_token == 6 * 4 * (24 + 16) * 2


@pytest.mark.parametrize(
    "key", ["attention.kv_source_map", "attention.compress_ratios", "num_loops", "attention.sliding_window"]
)
def test_a_key_that_may_change_the_count_and_is_not_understood_is_refused(write, key):
    with pytest.raises(ManyheadsError, match=f"brand-new.{key} is 2"):
        calc(write("brand-new", {key: 2}))


def test_the_keys_of_what_is_not_attention_are_no_refusal(write):
    names = [name for name in vars(gguf.Keys.LLM).values() if str(name).startswith("{arch}.")]
    keys = {
        name.removeprefix("{arch}."): 2 for name in names if not re.search("block_count|{dense}|nextn", name)
    }
    assert calc(write("llama", keys | SHAPE | {"attention.layer_norm_rms_epsilon": 1})).cache_bytes


def test_a_big_endian_header_and_a_key_that_is_not_used(write):
    result = calc(write("llama", {"attention.sliding_window": 8}, endianess=gguf.GGUFEndian.BIG))
    assert result.cache_bytes_per_token == 6 * 2 * 2 * 64 * 2
    assert "llama.attention.sliding_window" in result.notes[-1]


@pytest.mark.parametrize("length", [0, 3, 20, 60, 5000, -2])
def test_a_header_that_is_cut_off_is_refused(write, length):
    path = write("llama", {})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ManyheadsError, match="damaged or unfinished GGUF header"):
        calc(path)
