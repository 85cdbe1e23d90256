"""What vLLM runs: a stock checkpoint with its own model code, and a bundled one through our plug-in."""

import shlex

from manyheads.models.families import BUNDLED_PREFIX, family_name
from manyheads.plan import Plan, read_record
from manyheads.runtimes.runtime import CacheType, Config, Runtime
from manyheads.runtimes.shapes import ShapeRules
from manyheads.runtimes.vllm.plugin import SERVED


class Vllm(Runtime):
    name = "vllm"
    title = "vLLM"
    cache_types = (CacheType("auto", 2), CacheType("fp8", 1, ("--kv-cache-dtype", "fp8")))
    weight_types = ("bf16", "fp8", "int4", "quantised")
    made_weight_types = ("fp8",)
    shaped_families = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3", "phi3")

    def refusal(self, plan: Plan, config: Config) -> str | None:
        family = family_name(config["model_type"])
        if _is_bundled(config):
            unserved = f"is an edited {family}, and the plug-in for vLLM serves {', '.join(SERVED)}"
            return None if family in SERVED else unserved
        if read_record(config) is None:
            return None  # Which unedited models it serves is for vLLM to say.
        if family not in self.shaped_families:
            return f"is an edited {family}, and vLLM's shapes are known for {', '.join(self.shaped_families)}"
        if not self.shape_rules(config).loads(plan):
            return "has a shape that vLLM cannot load; edit the original with --for vllm"
        return None

    def cache_types_for(self, config: Config) -> tuple[CacheType, ...]:
        # The plug-in has one kind of cache, and a bundled config is read by the checkpoint's own code.
        return (CacheType("auto", 2, ("--trust-remote-code",)),) if _is_bundled(config) else self.cache_types

    def shape_rules(self, config: Config) -> ShapeRules:
        counts = _head_counts(family_name(config["model_type"]), config.get("text_config", config))
        return ShapeRules(same_in_every_layer=True, head_counts=counts)

    def serve_command(
        self, model: str, context: int, users: int, cache: CacheType, weights: str | None = None
    ) -> str:
        limits = ["--max-model-len", str(context), "--max-num-seqs", str(users)]
        return shlex.join(
            ["vllm", "serve", model, *limits, *(["--quantization", weights] if weights else []), *cache.flags]
        )


def _is_bundled(config: Config) -> bool:
    return config.get("model_type", "").startswith(BUNDLED_PREFIX)


def _head_counts(family: str, config: Config) -> frozenset[int] | None:
    width = config["hidden_size"]
    rope_type = (config.get("rope_parameters") or {}).get("rope_type")
    # Phi-3's config takes d_head to be the width over the heads for its long RoPE, and so does vLLM 0.33's Qwen2.
    if family == "qwen2" or (family == "phi3" and rope_type == "longrope"):
        d_head = config.get("head_dim") or width // config["num_attention_heads"]
        return frozenset({width // d_head})
    # vLLM reads the config through transformers, where these want the heads to divide the width. A Llama without
    # biases escapes that, because it is saved as a Mistral.
    biased_llama = family == "llama" and (config.get("attention_bias") or config.get("mlp_bias"))
    if biased_llama or family.startswith("gemma"):
        return frozenset(heads for heads in range(1, width + 1) if width % heads == 0)
    return None
