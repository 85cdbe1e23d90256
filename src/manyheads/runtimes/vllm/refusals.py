"""What the plug-in does not serve. Each is refused by name before any weight is loaded."""

from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.models.families import family_name
from manyheads.plan import LayerPlan, Plan
from manyheads.runtimes.vllm.runtime import Vllm


def require_servable(vllm_config: Any) -> None:
    if unsupported := [name for name, is_used in _options(vllm_config).items() if is_used]:
        raise ManyheadsError(f"a checkpoint with its own windows or heads does not run with {unsupported[0]}")
    config = vllm_config.model_config.hf_config
    plan = Plan.from_record(config.manyheads)
    if reason := Vllm().refusal(plan, config.to_dict()):
        raise ManyheadsError(f"{vllm_config.model_config.model} {reason}")
    ranks = vllm_config.parallel_config.tensor_parallel_size
    if ranks > 1 and not has_stock_forward(config):
        raise ManyheadsError(
            f"--tensor-parallel-size {ranks} cannot split this {family_name(config.model_type)}, whose attention keeps "
            "the checkpoint's own layout; serve it on one device"
        )
    for layer in plan.layers:
        if not _splits(layer, ranks):
            raise ManyheadsError(
                f"--tensor-parallel-size {ranks} cannot split {layer.name}, whose {len(layer.heads)} heads read the KV "
                f"heads {list(layer.kv_of_head)}; serve it on one device, or prune with --for vllm"
            )


def has_stock_forward(config: Any) -> bool:
    """Whether the stock attention module, which vLLM can fuse and split, runs the checkpoint's layers.

    One with a single projection cuts that by the config's head counts, or in another order than the checkpoint's.
    """
    family = family_name(config.model_type)
    if family == "phi3":
        counts = config.num_attention_heads, config.num_key_value_heads
        layers = Plan.from_record(config.manyheads).layers
        return all((len(layer.heads), layer.kv_heads) == counts for layer in layers if layer.heads)
    return family not in ("gpt2", "gpt_bigcode", "gpt_neox", "opt")


def _options(config: Any) -> dict[str, bool]:
    cache, parallel = config.cache_config, config.parallel_config
    has_cache_scheme = getattr(config.quant_config, "kv_cache_scheme", None) is not None
    return {
        "--kv-cache-dtype, since it rounds its cache itself": cache.cache_dtype != "auto" or has_cache_scheme,
        "a --block-size that is no multiple of 16": cache.block_size % 16 != 0,
        "--prefix-match-unit": cache.prefix_match_unit is not None,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "--disable-hybrid-kv-cache-manager": bool(config.scheduler_config.disable_hybrid_kv_cache_manager),
        "a KV connector or KV offloading": bool(config.kv_transfer_config or cache.kv_offloading_size),
        "speculative decoding": config.speculative_config is not None,
        "--enable-lora; merge the adapter first": config.lora_config is not None,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "microbatches": parallel.enable_dbo or parallel.ubatch_size > 1,
        "a pooling runner": config.model_config.runner_type != "generate",
    }


def _splits(layer: LayerPlan, ranks: int) -> bool:
    """vLLM gives each process an equal run of the heads, and one of the KV heads or a copy of one KV head."""
    heads, kv_heads = len(layer.heads), layer.kv_heads
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        return False
    for head, kv_head in enumerate(layer.kv_of_head):
        first = head * ranks // heads * kv_heads // ranks
        if not first <= kv_head < first + max(kv_heads // ranks, 1):
            return False
    return True
