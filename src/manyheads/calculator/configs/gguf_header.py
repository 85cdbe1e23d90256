"""The shapes of a model's attention layers, from the header of a GGUF file."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from manyheads.calculator.configs.fields import Fields
from manyheads.calculator.configs.states import mamba2_state
from manyheads.calculator.configs.unread import refuse_unread
from manyheads.calculator.layers import AttentionLayer, FixedState, Latent, LayerState, ModelShape

_WINDOW = "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"
_INTERVAL = "full_attention_interval"
_RECURRENT = "attention.recurrent_layers"
# What llama.cpp knows of an architecture, and its header leaves unsaid. Every nth layer has full attention.
_DEFAULTS: dict[str, dict[str, int]] = {
    "afmoe": {_PATTERN: 4},
    "cohere2": {_PATTERN: 4},
    "cohere2moe": {_PATTERN: 4},
    "exaone4": {_PATTERN: 4},
    "exaone-moe": {_PATTERN: 4},
    "gemma-embedding": {_PATTERN: 6},
    "gemma2": {_PATTERN: 2, _WINDOW: 4096},
    "gemma3": {_PATTERN: 6},
    "gemma3n": {_PATTERN: 5},
    "gpt-oss": {_PATTERN: 2},
    "llama4": {_PATTERN: 4, _WINDOW: 8192},
    "minimax-01": {_INTERVAL: 8},
    "modern-bert": {_PATTERN: 3},
    "olmo2": {_PATTERN: 4},
    "qwen35": {_INTERVAL: 4},
    "qwen35moe": {_INTERVAL: 4},
    "qwen3next": {_INTERVAL: 4},
    "smallthinker": {_PATTERN: 4},
}
_FULL_LAYER_FIRST = ("cohere2moe", "modern-bert", "smallthinker")  # and not last, in each period
_WINDOW_UNUSED = ("deci", "llama", "phi3", "qwen2", "qwen3", "starcoder2")  # llama.cpp keeps all their tokens
_GATED = ("afmoe", "qwen3next", "qwen35", "qwen35moe")
_ENCODERS = re.compile(r".*bert.*|t5encoder|gemma-embedding")
_UNCOVERED = ("clip", "t5")
_HARMLESS = ("clamp_kqv", "relative_buckets_count", "key_length_swa", "value_length_swa", "sliding_window")


def describe_gguf(header: Mapping[str, Any]) -> ModelShape:
    """`header` maps the file's keys, such as `llama.block_count`, to their values."""
    whole = Fields(header)
    architecture = whole.get("general.architecture")
    if not isinstance(architecture, str):
        raise whole.malformed("general.architecture", "a string; of a split model, give the first file")
    if architecture in _UNCOVERED:
        raise whole.unreadable("general.architecture")
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in header.items() if key.startswith(prefix)}
    fields = Fields(_DEFAULTS.get(architecture, {}) | own, prefix)

    blocks = fields.layer_count("block_count")
    # Blocks that predict further tokens are stored last, and ordinary decoding does not run them.
    depth = blocks - (fields.optional_count("nextn_predict_layers", least=0) or 0)
    heads = _per_layer(fields, "attention.head_count", blocks)
    has_kv_count = fields.get("attention.head_count_kv") is not None
    kv_heads = _per_layer(fields, "attention.head_count_kv", blocks) if has_kv_count else heads
    windows = _windows(fields, architecture, blocks)
    interval = fields.optional_count(_INTERVAL) or 1
    recurrent = [(index + 1) % interval > 0 for index in range(blocks)]
    if _RECURRENT in fields:
        recurrent = _flags(fields, _RECURRENT, blocks)
    first_reader = depth - (fields.optional_count("attention.shared_kv_layers", least=0) or 0)
    caches = fields.flag("attention.causal", default=not _ENCODERS.fullmatch(architecture))

    layers = []
    for index in range(depth):
        if heads[index] and kv_heads[index] and not recurrent[index]:
            layer = _layer(fields, heads[index], kv_heads[index], windows[index])
            gate_width = layer.d_value if architecture in _GATED else 0
            shared = index >= first_reader
            layers.append(
                replace(
                    layer, index=index, keeps_cache=caches, gate_width=gate_width, reads_earlier_cache=shared
                )
            )

    state = _state(fields, architecture, depth, {layer.index for layer in layers}, max(heads))
    notes = ["A GGUF file's quantisation is that of its weights; --dtype gives the cache's."]
    if state is None and len(layers) < depth:
        notes.append("Whatever state the layers without attention keep is not counted.")
    if fields.get(_WINDOW) and _PATTERN not in fields:
        notes.append(
            f"llama.cpp does not apply {prefix}{_WINDOW} in this architecture, and keeps every token."
        )
    if any(layer.latent and layer.latent.expanded for layer in layers):
        notes.append(
            "This file lacks the _mla keys, so llama.cpp caches each head's keys and values, not the latent."
        )
    if layers:
        refuse_unread(fields, tuple(f"attention.{name}" for name in _HARMLESS))
    return ModelShape(
        tuple(layers),
        max_context=fields.optional_count("context_length", least=0) or None,
        state=state,
        notes=tuple(notes),
    )


def _per_layer(fields: Fields, name: str, blocks: int) -> list[int]:
    if isinstance(fields.get(name), list):
        return fields.counts(name, blocks, least=0)
    return [fields.count(name, least=0)] * blocks


def _flags(fields: Fields, name: str, blocks: int) -> list[bool]:
    flags = fields.get(name)
    if not isinstance(flags, list) or len(flags) < blocks:
        raise fields.malformed(name, f"a list of {blocks} entries")
    return [bool(flag) for flag in flags]


def _windows(fields: Fields, architecture: str, blocks: int) -> list[int | None]:
    """The pattern is a flag for each layer, or the period of the full layers."""
    window = fields.optional_count(_WINDOW, least=0) or None
    pattern = fields.get(_PATTERN)
    if window is None or (pattern is None and architecture in _WINDOW_UNUSED):
        return [None] * blocks
    if architecture == "modern-bert":
        window |= 1  # half of it lies on either side of the query
    if isinstance(pattern, list):
        return [window if slides else None for slides in _flags(fields, _PATTERN, blocks)]
    if _PATTERN not in _DEFAULTS.get(architecture, {}):
        raise fields.unreadable(_WINDOW, "and calc does not know which layers of this architecture have it")
    period = fields.count(_PATTERN, least=0)
    full = 0 if architecture in _FULL_LAYER_FIRST else period - 1
    return [window if not period or index % period != full else None for index in range(blocks)]


def _layer(fields: Fields, heads: int, kv_heads: int, window: int | None) -> AttentionLayer:
    d_model = fields.count("embedding_length")
    kv_rank = fields.optional_count("attention.kv_lora_rank", least=0)

    def width(name: str) -> int:
        ordinary = fields.optional_count(name) or d_model // heads
        if kv_rank:
            return fields.optional_count(f"{name}_mla") or ordinary
        return (fields.optional_count(f"{name}_swa") or ordinary) if window else ordinary

    d_head = width("attention.key_length")
    d_value = width("attention.value_length")
    if not kv_rank:
        return AttentionLayer("", 0, d_model, heads, kv_heads, d_head, d_value, window)
    latent = Latent(
        kv_rank,
        q_rank=fields.optional_count("attention.q_lora_rank", least=0) or None,
        d_rope=fields.count("rope.dimension_count", least=0),
        top_k=fields.optional_count("attention.indexer.top_k"),
        index_heads=fields.optional_count("attention.indexer.head_count") or 0,
        d_index=fields.optional_count("attention.indexer.key_length") or 0,
        expanded=not (fields.get("attention.key_length_mla") and fields.get("attention.value_length_mla")),
    )
    return AttentionLayer("", 0, d_model, heads, heads, d_head, d_value, window, latent=latent)


def _state(
    fields: Fields, architecture: str, depth: int, attending: set[int], heads: int
) -> FixedState | None:
    indices = [index for index in range(depth) if index not in attending or architecture == "falcon-h1"]
    if architecture.startswith("nemotron_h"):  # Its MLPs are layers of their own.
        mlp_widths = _per_layer(fields, "feed_forward_length", fields.count("block_count"))
        indices = [index for index in indices if not mlp_widths[index]]
    if "shortconv.l_cache" in fields:
        state = LayerState(0, fields.count("shortconv.l_cache") * fields.count("embedding_length"))
    elif "kda.head_dim" in fields:
        d_head = fields.count("kda.head_dim")
        state = mamba2_state(heads * d_head, d_head, heads, fields.count("ssm.conv_kernel"))
    elif architecture == "minimax-01":
        d_head = fields.optional_count("attention.key_length") or fields.count("embedding_length") // heads
        state = LayerState(heads * d_head**2, 0)
    elif "ssm.inner_size" in fields:
        state = mamba2_state(
            inner=fields.count("ssm.inner_size"),
            d_state=fields.count("ssm.state_size"),
            groups=fields.optional_count("ssm.group_count", least=0) or 0,
            kernel=fields.count("ssm.conv_kernel"),
        )
    else:
        return None
    return FixedState(len(indices), state) if indices else None
