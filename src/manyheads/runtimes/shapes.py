"""The attention shapes that llama.cpp and vLLM can load, with no padding and no custom code.

The rules for llama.cpp are tested against it. Those for vLLM come from reading the source of its version 0.33
(`model_executor/models/` and `layers/attention/attention.py`), for one device; vLLM itself was not run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.models.families import family_name

RUNTIMES = ("llama.cpp", "vllm")
LLAMA_CPP_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
VLLM_FAMILIES = (*LLAMA_CPP_FAMILIES, "gemma2", "gemma3_text", "gemma3", "phi3")


@dataclass(frozen=True)
class ShapeRules:
    """In both runtimes, all KV heads of one layer serve the same number of heads. These are the further rules."""

    same_in_every_layer: bool
    empty_layers: bool = False  # whether a layer other than the first may lose all its heads
    head_counts: frozenset[int] | None = None  # the only numbers of heads that a layer may have

    def allows(self, layer_index: int, heads: int, kv_heads: int) -> bool:
        """Whether one layer may have `kv_heads` equal groups, with `heads` heads in all."""
        if heads == 0:
            return self.empty_layers and layer_index > 0
        return heads % kv_heads == 0 and (self.head_counts is None or heads in self.head_counts)


def require_runtime(runtime: str) -> None:
    if runtime not in RUNTIMES:
        raise ManyheadsError(f"--for is {' or '.join(RUNTIMES)}, not {runtime!r}")


def shape_rules(runtime: str, config: Mapping[str, Any]) -> ShapeRules:
    """The rules for the model that `config` describes. A family that the runtime cannot take edited is refused."""
    require_runtime(runtime)
    family = family_name(config["model_type"])
    families = LLAMA_CPP_FAMILIES if runtime == "llama.cpp" else VLLM_FAMILIES
    if family not in families:
        raise ManyheadsError(
            f"manyheads knows the shapes that {runtime} loads for {', '.join(families)}, and this model is a "
            f"{family}; leave out --for, and run the result in transformers or through export --to onnx"
        )
    if runtime == "llama.cpp":
        return _llama_cpp_rules(family, config)
    return ShapeRules(same_in_every_layer=True, head_counts=_vllm_head_counts(family, config))


def _llama_cpp_rules(family: str, config: Mapping[str, Any]) -> ShapeRules:
    # Only the `deci` architecture has a head count for each layer, and it lacks Qwen3's QK-norm.
    if family == "qwen3":
        return ShapeRules(same_in_every_layer=True)
    # It skips a layer without heads altogether, and would lose the bias of its output projection.
    return ShapeRules(same_in_every_layer=False, empty_layers=not config.get("attention_bias"))


def _vllm_head_counts(family: str, config: Mapping[str, Any]) -> frozenset[int] | None:
    config = config.get("text_config", config)
    width = config["hidden_size"]
    rope_type = (config.get("rope_parameters") or {}).get("rope_type")
    # vLLM's Qwen2 takes d_head to be the width over the heads, and so does Phi-3's config for its long RoPE.
    if family == "qwen2" or (family == "phi3" and rope_type == "longrope"):
        d_head = config.get("head_dim") or width // config["num_attention_heads"]
        return frozenset({width // d_head})
    # vLLM reads the config through transformers, where these want the heads to divide the width. A Llama without
    # biases escapes that, because it is saved as a Mistral.
    biased_llama = family == "llama" and (config.get("attention_bias") or config.get("mlp_bias"))
    if biased_llama or family.startswith("gemma"):
        return frozenset(heads for heads in range(1, width + 1) if width % heads == 0)
    return None
