"""What llama.cpp runs, of the models that manyheads writes as GGUF."""

import shlex
from pathlib import PurePath

from manyheads.models.families import family_name
from manyheads.plan import Plan
from manyheads.runtimes.runtime import CacheType, Config, ExportFormat, Runtime
from manyheads.runtimes.shapes import ShapeRules

# RoPE settings that llama.cpp does not read from these architectures' files, and the values that it assumes.
_ASSUMED_ROPE = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def _quantised_cache(name: str, bits: int) -> CacheType:
    """Each block of 32 numbers has a scale of 16 bits. Values can be quantised only under flash attention."""
    return CacheType(name, (32 * bits + 16) / 8 / 32, ("-ctk", name, "-ctv", name, "-fa", "on"), block=32)


class LlamaCpp(Runtime):
    name = "llama.cpp"
    title = "llama.cpp"
    cache_types = (CacheType("f16", 2), _quantised_cache("q8_0", 8), _quantised_cache("q4_0", 4))
    weight_types = ("bf16", "q8_0", "q4_k_m", "gguf")
    made_weight_types = ("q8_0", "q4_k_m")
    slides_every_layer = False
    export_format = ExportFormat(
        "gguf",
        precisions=("f16", "f32", "q8_0"),
        writer="manyheads.runtimes.llama_cpp.exporting",
        compared="log-probabilities",
        dtype="stored",  # so that a 16-bit model is never widened as a whole
        suffix=".gguf",
    )
    shaped_families = ("llama", "mistral", "qwen2", "qwen3")

    def refusal(self, plan: Plan, config: Config) -> str | None:
        """Heads and groups are no reason, since any of them can be padded to a shape that it loads."""
        family = family_name(config["model_type"])
        activation = config.get("hidden_act", "silu")
        if plan.is_windowed:
            return (
                "has a window for each head, which llama.cpp cannot express. For a smaller cache there, take the "
                "model from before `window` and run it with `-ctk q8_0 -ctv q8_0`, which halves the cache at "
                "almost no loss"
            )
        if family not in self.shaped_families:
            families = ", ".join(self.shaped_families)
            return f"is a {family}, and GGUF is written only for {families}"
        if activation not in ("silu", "swish"):
            return f"has the activation {activation}, and llama.cpp computes this family with silu"
        if family == "qwen3" and config.get("attention_bias"):
            return "has attention_bias, which llama.cpp's qwen3 lacks"
        return _rope_refusal(family, config.get("rope_parameters") or config.get("rope_scaling") or {})

    def shape_rules(self, config: Config) -> ShapeRules:
        # Only the `deci` architecture has a head count for each layer, and it lacks Qwen3's QK-norm.
        if family_name(config["model_type"]) == "qwen3":
            return ShapeRules(same_in_every_layer=True)
        # It skips a layer without heads altogether, and would lose the bias of its output projection.
        return ShapeRules(same_in_every_layer=False, empty_layers=not config.get("attention_bias"))

    def serve_command(
        self, model: str, context: int, users: int, cache: CacheType, weights: str | None = None
    ) -> str:
        """A model that is no GGUF file yet is exported first."""
        steps, file = [], model
        stem = PurePath(model).name or "model"
        if not model.lower().endswith(".gguf"):
            file = f"{stem}.gguf"
            steps.append(["manyheads", "export", model, "--to", "gguf", "-o", file])
        if weights:
            steps.append(["llama-quantize", file, f"{stem}-{weights}.gguf", weights])
            file = f"{stem}-{weights}.gguf"
        # Its users share one context between them.
        steps.append(
            ["llama-server", "-m", file, "-c", str(context * users), "-np", str(users), *cache.flags]
        )
        return " && ".join(map(shlex.join, steps))


def _rope_refusal(family: str, rope: Config) -> str | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    known = ["default", "linear", "yarn", *(["llama3"] if family in ("llama", "mistral") else [])]
    if kind not in known:
        return f"has RoPE of the type {kind}, and a {family} file can hold only {', '.join(known)}"
    for name, assumed in _ASSUMED_ROPE.items():
        if rope.get(name) not in (None, assumed):
            return f"has RoPE with {name} {rope[name]}, where llama.cpp would use {assumed}"
    return None
