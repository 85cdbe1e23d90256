"""Families' own ways of saying things, each turned into the fields that Llama and Gemma use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from manyheads.calculator.configs.fields import Fields
from manyheads.calculator.layers import AttentionLayer

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
LINEAR = "linear_attention"

Standard = dict[str, Any]
Dialect = Callable[[Fields], Standard]
# What no field says, such as a gate, is changed on the finished layers.
Adjustment = Callable[[Fields, Sequence[AttentionLayer]], list[AttentionLayer]]


def _pattern(fields: Fields, kind_of: Callable[[int], str]) -> Standard:
    """The `layer_types` that older configs leave unsaid."""
    if fields.get("layer_types") is not None:
        return {}
    return {"layer_types": [kind_of(index) for index in range(fields.layer_count())]}


def full_every(period: int, field: str = "", *, others: str = SLIDING) -> Dialect:
    """Every `period`th layer has full attention. `field`, if the config has it, overrides the period."""

    def dialect(fields: Fields) -> Standard:
        if fields.get("layer_types") is not None:
            return {}
        every = fields.optional_count(field) or period
        return _pattern(fields, lambda index: others if (index + 1) % every else FULL)

    return dialect


def switched_window(slides: Callable[[Fields, int], bool]) -> Dialect:
    """`sliding_window` counts only under `use_sliding_window`, and only in some layers."""

    def dialect(fields: Fields) -> Standard:
        on = fields.flag("use_sliding_window")
        if on and "sliding_window" not in fields:
            raise fields.missing("sliding_window")
        on = fields.get("sliding_window") is not None and on
        return _pattern(fields, lambda index: SLIDING if on and slides(fields, index) else FULL)

    return dialect


qwen = switched_window(lambda fields, index: index >= fields.count("max_window_layers", least=0))
qwen2_moe = switched_window(
    lambda fields, index: index % 2 == 0 and index < fields.count("max_window_layers", least=0)
)
qwen3_moe = switched_window(lambda fields, index: True)
smollm3 = switched_window(lambda fields, index: not _flags(fields, "no_rope_layers")[index])


def _flags(fields: Fields, name: str) -> list[int]:
    return fields.counts(name, fields.layer_count(), least=0)


def llama4(fields: Fields) -> Standard:
    if fields.get("attention_chunk_size") is None:
        return _pattern(fields, lambda index: FULL)
    if not fields.get("no_rope_layers"):
        return full_every(4, "no_rope_layer_interval", others=CHUNKED)(fields)
    has_rope = _flags(fields, "no_rope_layers")
    return _pattern(fields, lambda index: CHUNKED if has_rope[index] else FULL)


def attention_at(field: str) -> Dialect:
    """`field` lists the attention layers of a hybrid."""

    def dialect(fields: Fields) -> Standard:
        if fields.get("layer_types") is not None:
            return {}
        listed = set(fields.counts(field, least=0))
        return _pattern(fields, lambda index: FULL if index in listed else LINEAR)

    return dialect


def numbered_kinds(field: str, kinds: tuple[str, ...]) -> Dialect:
    """`field` has a number for each layer, which is an index among `kinds`."""

    def dialect(fields: Fields) -> Standard:
        if fields.get(field) is None or fields.get("layer_types") is not None:
            return {}
        numbers = _flags(fields, field)
        if max(numbers) >= len(kinds):
            raise fields.unreadable(field)
        return {"layer_types": [kinds[number] for number in numbers]}

    return dialect


def mimo_layers(fields: Fields) -> Standard:
    kinds = numbered_kinds("hybrid_layer_pattern", (FULL, SLIDING))(fields)
    return {**kinds, "sliding_window": fields.count("sliding_window", "sliding_window_size")}


def exaone(fields: Fields) -> Standard:
    """The pattern is the period of the full layers, or letters that repeat: "LLLG" is three local and one global."""
    pattern = fields.get("sliding_window_pattern")
    if fields.get("layer_types") is None and "sliding_window" not in fields:
        raise fields.missing("sliding_window")
    if fields.get("sliding_window") is None:
        return _pattern(fields, lambda index: FULL)
    if not isinstance(pattern, str):
        return full_every(4, "sliding_window_pattern")(fields)
    if not pattern or set(pattern) - set("LG"):
        raise fields.malformed("sliding_window_pattern", "a number, or a string of the letters L and G")
    return _pattern(fields, lambda index: SLIDING if pattern[index % len(pattern)] == "L" else FULL)


def granite_hybrid(fields: Fields) -> Standard:
    return {"layer_types": fields.get("layer_types") or fields.get("layers_block_type")}


def deci(fields: Fields) -> Standard:
    """An architecture search gave each layer its own number of KV heads, or took its attention away."""
    if fields.get("block_configs") is None:
        counts = fields.counts("num_key_value_heads_per_layer", fields.layer_count())
        return {
            "per_layer_config": {
                str(index): {"num_key_value_heads": count} for index, count in enumerate(counts)
            }
        }
    kinds = []
    per_layer = {}
    for index, block in enumerate(fields.sections("block_configs", fields.layer_count())):
        attention = block.section("attention")
        if attention.flag("no_op") or attention.flag("replace_with_linear"):
            kinds.append("mlp")
            continue
        for name in ("num_sink_tokens", "sparsify"):
            if attention.get(name):
                raise attention.unreadable(name)
        kv_heads, rest = divmod(fields.count("num_attention_heads"), attention.count("n_heads_in_group"))
        if rest:
            raise attention.malformed("n_heads_in_group", "a divisor of num_attention_heads")
        window = attention.optional_count("window_length")
        kinds.append(SLIDING if window else FULL)
        per_layer[str(index)] = {"num_key_value_heads": kv_heads, "sliding_window": window}
    return {"layer_types": kinds, "per_layer_config": per_layer}


def jamba(fields: Fields) -> Standard:
    period = fields.count("attn_layer_period")
    offset = fields.count("attn_layer_offset", least=0)
    return _pattern(fields, lambda index: FULL if index % period == offset else LINEAR)


def kimi_linear(fields: Fields) -> Standard:
    if fields.get("layer_types") is not None:
        return {}
    from_one = set(fields.section("linear_attn_config").counts("full_attn_layers"))
    return _pattern(fields, lambda index: FULL if index + 1 in from_one else LINEAR)


def recurrent_gemma(fields: Fields) -> Standard:
    blocks = fields.words("block_types")
    if not blocks or set(blocks) - {"recurrent", "attention"}:
        raise fields.unreadable("block_types")
    kinds = _pattern(fields, lambda index: SLIDING if blocks[index % len(blocks)] == "attention" else LINEAR)
    return {**kinds, "sliding_window": fields.count("attention_window_size")}


def nemotron_h(fields: Fields) -> Standard:
    name = "layers_block_type"
    if fields.get(name) is not None:
        kinds = fields.words(name)
    else:
        name = "hybrid_override_pattern"
        letters = {"*": FULL, "M": LINEAR, "-": "mlp", "E": "moe"}
        pattern = fields.get(name)
        if not isinstance(pattern, str) or set(pattern) - set(letters):
            raise fields.malformed(name, "a string of the letters M, E, * and -")
        kinds = [letters[letter] for letter in pattern]
    return {
        "layer_types": kinds,
        "num_hidden_layers": fields.within_layer_limit(name, len(kinds)),
        "head_dim": fields.optional_count("attention_head_dim") or fields.count("head_dim"),
    }


def falcon(fields: Fields) -> Standard:
    if "n_head_kv" in fields:
        return {"num_key_value_heads": fields.count("n_head_kv")}
    if fields.flag("new_decoder_architecture"):
        return {"num_key_value_heads": fields.optional_count("num_kv_heads")}
    return multi_query(fields)


def multi_query(fields: Fields) -> Standard:
    return {"num_key_value_heads": 1 if fields.flag("multi_query") else None}


def chatglm(fields: Fields) -> Standard:
    if "multi_query_attention" not in fields:
        raise fields.missing("multi_query_attention")
    groups = fields.count("multi_query_group_num") if fields.flag("multi_query_attention") else None
    return {"num_key_value_heads": groups, "head_dim": fields.count("kv_channels")}


def mpt(fields: Fields) -> Standard:
    attention = fields.section("attn_config")
    kind = attention.get("attn_type")
    if attention.get("sliding_window_size") not in (None, -1):
        raise attention.unreadable("sliding_window_size")
    if kind == "grouped_query_attention":
        return {"num_key_value_heads": attention.count("kv_n_heads")}
    if kind not in (None, "multihead_attention", "multiquery_attention"):
        raise attention.unreadable("attn_type")
    return {"num_key_value_heads": 1 if kind == "multiquery_attention" else None}


def dbrx(fields: Fields) -> Standard:
    return {"num_key_value_heads": fields.section("attn_config").count("kv_n_heads")}


def openelm(fields: Fields) -> Standard:
    layers = fields.layer_count()
    pairs = zip(fields.counts("num_query_heads", layers), fields.counts("num_kv_heads", layers), strict=True)
    per_layer = [{"num_attention_heads": heads, "num_key_value_heads": kv_heads} for heads, kv_heads in pairs]
    return {"per_layer_config": {str(index): values for index, values in enumerate(per_layer)}}


def gemma4(fields: Fields) -> Standard:
    kinds = fields.updated(full_every(6)(fields)).words("layer_types", fields.layer_count())
    kinds[-1] = FULL
    if "per_layer_config" in fields:
        return {"layer_types": kinds, "per_layer_config": fields.get("per_layer_config")}
    wide = {"head_dim": fields.count("global_head_dim")}
    if fields.flag("attention_k_eq_v") and fields.get("num_global_key_value_heads") is not None:
        wide["num_key_value_heads"] = fields.count("num_global_key_value_heads")
    per_layer = {str(index): wide for index, kind in enumerate(kinds) if kind == FULL}
    return {"layer_types": kinds, "per_layer_config": per_layer}


def rounded_down(fields: Fields) -> Standard:
    width = fields.count("hidden_size") // fields.count("num_attention_heads")
    return {"head_dim": fields.optional_count("head_dim") or width}


def longcat(fields: Fields) -> Standard:
    # Each of its layers holds two attention blocks.
    return {"num_hidden_layers": 2 * fields.count("num_layers"), "num_layers": None}


def modernbert(fields: Fields) -> Standard:
    every = fields.optional_count("global_attn_every_n_layers") or 3
    reach = fields.count("local_attention") // 2
    window = reach if fields.get("model_type") == "modernbert-decoder" else 2 * reach + 1
    return {**_pattern(fields, lambda index: SLIDING if index % every else FULL), "sliding_window": window}


def gated(fields: Fields, layers: Sequence[AttentionLayer]) -> list[AttentionLayer]:
    return [replace(layer, gate_width=layer.d_head) for layer in layers]


def shared_cache(fields: Fields, layers: Sequence[AttentionLayer]) -> list[AttentionLayer]:
    """The last layers of Gemma 3n and 4 read an earlier layer's cache and have no K or V of their own."""
    first_reader = len(layers) - fields.count("num_kv_shared_layers", least=0)
    k_is_v = fields.flag("attention_k_eq_v")
    return [
        replace(
            layer,
            reads_earlier_cache=layer.index >= first_reader,
            values_from_keys=k_is_v and layer.window is None,
        )
        for layer in layers
    ]


def mimo(fields: Fields, layers: Sequence[AttentionLayer]) -> list[AttentionLayer]:
    """Sliding layers have twice the KV heads, unless the config gives them a shape of their own."""

    def reshaped(layer: AttentionLayer) -> AttentionLayer:
        layer = replace(layer, d_value=fields.count("v_head_dim"))
        if not layer.window:
            return layer
        return replace(
            layer,
            heads=fields.optional_count("swa_num_attention_heads") or layer.heads,
            kv_heads=fields.optional_count("swa_num_key_value_heads") or 2 * layer.kv_heads,
            d_head=fields.optional_count("swa_head_dim") or layer.d_head,
            d_value=fields.optional_count("swa_v_head_dim") or layer.d_value,
        )

    return [reshaped(layer) for layer in layers]


def albert(fields: Fields, layers: Sequence[AttentionLayer]) -> list[AttentionLayer]:
    for name in ("num_hidden_groups", "inner_group_num"):
        if fields.optional_count(name) not in (None, 1):
            raise fields.unreadable(name)
    return [replace(layer, reuses_weights=layer.index > 0) for layer in layers]


def looped(field: str) -> Adjustment:
    """Each pass over the stack has the same weights, and a cache of its own."""

    def adjust(fields: Fields, layers: Sequence[AttentionLayer]) -> list[AttentionLayer]:
        runs = fields.within_layer_limit(field, fields.count(field) * len(layers))
        return [
            replace(layers[run % len(layers)], index=run, reuses_weights=run >= len(layers))
            for run in range(runs)
        ]

    return adjust


def indexed(fields: Fields, layers: Sequence[AttentionLayer]) -> list[AttentionLayer]:
    """DeepSeek's sparse attention. A layer whose indexer is "shared" uses an earlier layer's picks."""
    if "indexer_types" not in fields and any(key.startswith("index_topk_") for key in fields.values):
        raise fields.missing("indexer_types")
    owners = (
        fields.words("indexer_types", len(layers)) if "indexer_types" in fields else ["full"] * len(layers)
    )
    top_k, heads, width = map(fields.count, ("index_topk", "index_n_heads", "index_head_dim"))
    return [
        replace(
            layer, latent=replace(layer.latent, top_k=top_k, index_heads=own * heads, d_index=own * width)
        )
        for layer, own in zip(layers, (owner != "shared" for owner in owners), strict=True)
        if layer.latent
    ]
