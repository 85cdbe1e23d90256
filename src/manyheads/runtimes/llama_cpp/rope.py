"""A config's RoPE settings, in llama.cpp's terms."""

import math
from collections.abc import Mapping
from typing import Any

import gguf
import torch
from jaxtyping import Float
from torch import Tensor


def add_rope(writer: gguf.GGUFWriter, config: Mapping[str, Any], d_head: int) -> None:
    rope = config["rope_parameters"]
    kind = rope["rope_type"]
    writer.add_rope_dimension_count(d_head)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        trained_context = rope["original_max_position_embeddings"]
        factor = rope["factor"] or config["max_position_embeddings"] / trained_context
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        writer.add_rope_scaling_orig_ctx_len(trained_context)
        # llama.cpp applies YaRN's usual magnitude itself, and multiplies it by this.
        writer.add_rope_scaling_attn_factors(_yarn_magnitude(rope, factor) / _usual_magnitude(factor))


def frequency_divisors(config: Mapping[str, Any], d_head: int) -> Float[Tensor, " pairs"] | None:
    """Llama 3 slows its low frequencies, and leaves its high ones. llama.cpp takes that as one divisor for each."""
    rope = config["rope_parameters"]
    if rope["rope_type"] != "llama3":
        return None
    frequencies = rope["rope_theta"] ** -(torch.arange(0, d_head, 2) / d_head)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    span = rope["high_freq_factor"] - rope["low_freq_factor"]
    kept = ((turns - rope["low_freq_factor"]) / span).clamp(0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])


def _yarn_magnitude(rope: Mapping[str, Any], factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return _usual_magnitude(factor, rope["mscale"]) / _usual_magnitude(factor, rope["mscale_all_dim"])
    return _usual_magnitude(factor)


def _usual_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(1, factor))
