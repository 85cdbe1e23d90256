"""The entry point that every vLLM process calls. It imports neither torch nor the model, and never fails."""

from importlib.metadata import version

from manyheads.errors import ManyheadsError

# vLLM's cache interface changes between minor versions.
VERSION = "0.36"

# The families whose bundled checkpoints are served, and the stock class of each.
SERVED = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",  # for text alone
    "phi3": "Phi3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "granite": "GraniteForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "olmo3": "Olmo3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_bigcode": "GPTBigCodeForCausalLM",
    "gpt_neox": "GPTNeoXForCausalLM",
    "opt": "OPTForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
}
_MIXTURES = ("mixtral", "qwen3_moe", "gpt_oss")


def register() -> None:
    from vllm import ModelRegistry

    for family, stock in SERVED.items():
        name = "ManyheadsMoEForCausalLM" if family in _MIXTURES else "ManyheadsForCausalLM"
        ModelRegistry.register_model(f"Manyheads{stock}", f"manyheads.runtimes.vllm.model:{name}")


def require_version() -> None:
    installed = version("vllm")
    if not installed.startswith(f"{VERSION}."):
        raise ManyheadsError(
            f"manyheads serves its checkpoints in vLLM {VERSION}, and this is vLLM {installed}; run "
            "pip install 'manyheads[vllm]'"
        )
