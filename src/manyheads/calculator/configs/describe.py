"""From a config to the shapes of the model's attention layers."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from manyheads.calculator.configs.dialects import CHUNKED, FULL, LINEAR, SLIDING
from manyheads.calculator.configs.families import (
    BIDIRECTIONAL,
    FAMILIES,
    HARMLESS,
    HEAD_DIM,
    IRREGULAR,
    KV_HEADS,
    LAYER_TYPES,
    WINDOW,
    Family,
)
from manyheads.calculator.configs.fields import Fields
from manyheads.calculator.configs.unread import refuse_unread, suspect_fields
from manyheads.calculator.layers import AttentionLayer, FixedState, Latent, ModelShape
from manyheads.calculator.widths import head_width
from manyheads.errors import ManyheadsError
from manyheads.plan import RECORD, Plan, read_record

_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_CONTEXT_FIELDS = (
    "max_target_positions",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
)
_WINDOW_FIELDS = {SLIDING: WINDOW, CHUNKED: "attention_chunk_size"}
_STATEFUL = {LINEAR, "mamba", "conv"}
_NOT_ATTENTION = {*_STATEFUL, "mlp", "moe"}


def describe_attention(config: Mapping[str, Any]) -> ModelShape:
    """The attention layers of a model, from its config.json or `model.config.to_dict()`."""
    record = read_record(config)
    fields = _text_model(Fields({name: value for name, value in config.items() if name != RECORD}))
    notes = [f"Only the text model ({fields.prefix[:-1]}) is counted."] if fields.prefix else []
    family = FAMILIES.get(_family_name(fields))
    if family is None:
        family, fields = _unlisted(fields)
        notes.append(
            "This family is not one that calc has been checked against. Its config uses only Llama's "
            "attention fields, and is read as Llama's is."
        )
    given = fields
    fields = _standardised(fields, family)

    layers = _layers(fields, family)
    if family.adjust:
        layers = family.adjust(fields, layers)
    if ignored := _ignored_fields(given, family, layers):
        notes.append(f"This family's code never reads {' or '.join(ignored)}, so calc does not either.")
    state = _fixed_state(fields, family, notes)
    if layers:
        refuse_unread(
            given, (*family.ignores, *_WINDOW_FIELDS.values(), *HARMLESS.get(_family_name(fields), ()))
        )
    if record:
        layers = _edited(layers, Plan.from_record(record, {layer.name: layer.window for layer in layers}))
    fixed_source = _family_name(fields) == "whisper"
    return ModelShape(
        tuple(layers),
        max_context=_max_context(fields),
        source_context=fields.count("max_source_positions") if fixed_source else None,
        state=state,
        notes=tuple(notes),
    )


def _edited(layers: list[AttentionLayer], plan: Plan) -> list[AttentionLayer]:
    if odd := {layer.name for layer in layers} ^ {layer.name for layer in plan.layers}:
        raise ManyheadsError(
            f"only one of the config and its {RECORD} record has the attention layer {min(odd)}; restore the "
            "checkpoint's own config.json"
        )
    planned = {layer.name: layer for layer in plan.layers}
    return [layer.following(planned[layer.name]) for layer in layers]


def _fixed_state(fields: Fields, family: Family, notes: list[str]) -> FixedState | None:
    """A config that does not give the state's size still has a cache to count, so that gets a note and no error."""
    kinds = [] if fields.get(LAYER_TYPES) is None else fields.words(LAYER_TYPES)
    if not family.state_in_every_layer and not _STATEFUL & set(kinds):
        return None
    reason = "calc does not know its size in this family"
    if family.state:
        try:
            count = (
                fields.layer_count()
                if family.state_in_every_layer
                else sum(kind in _STATEFUL for kind in kinds)
            )
            return FixedState(count, family.state(fields))
        except ManyheadsError as error:
            reason = str(error).partition(";")[0]
    notes.append(
        f"Linear-attention and state-space layers keep a state of fixed size, which is not counted: {reason}."
    )
    return None


def _ignored_fields(given: Fields, family: Family, layers: list[AttentionLayer]) -> list[str]:
    """Fields that this family's code never reads, and that say something other than its shape."""
    if family.kind == "latent":
        return []
    actual = {KV_HEADS: [layer.kv_heads for layer in layers], HEAD_DIM: [layer.d_head for layer in layers]}
    return [
        given.prefix + name
        for name, values in actual.items()
        if name in family.ignores and given.get(name) not in (None, *values)
    ]


def _family_name(fields: Fields) -> str:
    name = fields.get("model_type") or ""
    if not isinstance(name, str):
        raise fields.malformed("model_type", "a string")
    return name.removeprefix(f"{RECORD}_")


def _text_model(fields: Fields) -> Fields:
    nest = next((name for name in _NESTS if fields.get(name) is not None), None)
    if nest is None:
        return fields
    inner = fields.section(nest)
    implied_type = f"{_family_name(fields)}_text"
    if not inner.get("model_type") and implied_type in FAMILIES:
        inner = inner.updated({"model_type": implied_type})
    if not inner.get("architectures"):  # which tell an unlisted decoder from an encoder
        inner = inner.updated({"architectures": fields.get("architectures")})
    return _text_model(inner)


def _unlisted(fields: Fields) -> tuple[Family, Fields]:
    """Accept an unknown family only if it is a decoder that says everything, and nothing unusual."""
    name = _family_name(fields)
    unknown = f"and calc does not know the family {name[:40]!r}" if name else "and it has no model_type"
    if fields.get("use_sliding_window") is False:
        fields = fields.updated({WINDOW: None})
    if fields.get(LAYER_TYPES) is not None and set(fields.words(LAYER_TYPES)) == {FULL}:
        fields = fields.updated({LAYER_TYPES: None, WINDOW: None})
    suspects = suspect_fields(fields)
    if suspects:
        raise fields.unreadable(suspects[0], unknown)
    family = Family(needs=("hidden_size", "num_attention_heads", "num_hidden_layers", KV_HEADS))
    _standardised(fields, family)
    classes = fields.get("architectures")
    is_decoder = (
        re.search("CausalLM|ConditionalGeneration", str(classes)) if classes else "use_cache" in fields
    )
    if name in IRREGULAR or ((name or classes) and not is_decoder):
        raise fields.unreadable(
            "model_type" if name else "architectures", "a family whose attention calc does not know"
        )
    return family, fields


def _standardised(fields: Fields, family: Family) -> Fields:
    """The same config in the fields that Llama and Gemma use."""
    fields = replace(fields, values={**family.defaults, **fields.values})
    for name in family.needs:
        if name not in fields and name != LAYER_TYPES:
            raise fields.missing(name)
    if BIDIRECTIONAL not in family.ignores and fields.get(BIDIRECTIONAL) not in (None, False, "vision"):
        raise fields.unreadable(BIDIRECTIONAL)
    if fields.get("kv_lora_rank") and family.kind != "latent":
        raise fields.unreadable("kv_lora_rank", "but its model_type has no latent attention")
    translated = family.dialect(fields) if family.dialect else {}
    if LAYER_TYPES in family.needs and fields.updated(translated).get(LAYER_TYPES) is None:
        raise fields.missing(LAYER_TYPES)
    if fields.get("per_layer_config") and "per_layer_config" not in translated:
        raise fields.unreadable("per_layer_config", "which this family's layers may not obey")
    return fields.updated(dict.fromkeys(family.ignores) | translated)


def _layers(fields: Fields, family: Family) -> list[AttentionLayer]:
    if family.kind == "recurrent":
        return []
    if family.kind in ("bart", "t5"):
        return _encoder_decoder(fields, is_t5=family.kind == "t5")
    decodes = family.kind != "encoder" or fields.flag("is_decoder")
    layers = _stack(fields, "", keeps_cache=decodes, latent=family.kind == "latent")
    return [*layers, *_cross(layers)] if decodes and fields.flag("add_cross_attention") else layers


def _encoder_decoder(fields: Fields, *, is_t5: bool) -> list[AttentionLayer]:
    def side(name: str, stack: str) -> list[AttentionLayer]:
        heads, depth = ("num_heads", "num_layers") if is_t5 else (f"{name}_attention_heads", f"{name}_layers")
        if is_t5 and name == "decoder" and fields.get("num_decoder_layers") is not None:
            depth = "num_decoder_layers"
        # transformers takes Llama's names for the encoder's numbers.
        shape = {
            "hidden_size": fields.count("d_model", "hidden_size"),
            "num_attention_heads": fields.count(
                heads, heads if "decoder" in heads else "num_attention_heads"
            ),
            "num_hidden_layers": fields.layer_count(
                depth, depth if "decoder" in depth else "num_hidden_layers"
            ),
            HEAD_DIM: fields.count("d_kv") if is_t5 else None,
        }
        return _stack(Fields(shape, fields.prefix, fields.read), stack, keeps_cache=name == "decoder")

    # Half of such a model keeps the whole config: T5 is used as an encoder, and BART as a decoder.
    if "EncoderModel" in str(fields.get("architectures")):
        return side("encoder", "")
    if not fields.flag("is_encoder_decoder", default=True):
        return side("encoder" if is_t5 else "decoder", "")
    decoder = side("decoder", "dec")
    return [*side("encoder", "enc"), *decoder, *_cross(decoder)]


def _cross(decoder: list[AttentionLayer]) -> list[AttentionLayer]:
    return [replace(layer, stack="cross", window=None) for layer in decoder]


def _stack(fields: Fields, stack: str, *, keeps_cache: bool, latent: bool = False) -> list[AttentionLayer]:
    overrides = _overrides(fields)
    layers = []
    for index, kind in enumerate(_layer_types(fields)):
        if kind in _NOT_ATTENTION:
            continue
        if kind not in (FULL, "attention", *_WINDOW_FIELDS) and not (latent and "index_topk" in fields):
            raise fields.updated({LAYER_TYPES: kind}).unreadable(
                LAYER_TYPES, "a kind of layer that calc does not cover"
            )
        own = fields.updated(overrides[index]) if index in overrides else fields
        window = own.count(_WINDOW_FIELDS[kind]) if kind in _WINDOW_FIELDS else None
        layer = _latent_layer(own) if latent else _plain_layer(own)
        layers.append(replace(layer, stack=stack, index=index, window=window, keeps_cache=keeps_cache))
    return layers


def _layer_types(fields: Fields) -> list[str]:
    depth = fields.layer_count()
    if fields.get(LAYER_TYPES) is not None:
        return fields.words(LAYER_TYPES, depth)
    windowed = [kind for kind, name in _WINDOW_FIELDS.items() if fields.get(name) is not None]
    return [windowed[0] if windowed and fields.flag("use_sliding_window", default=True) else FULL] * depth


def _overrides(fields: Fields) -> dict[int, Mapping[str, Any]]:
    if not fields.get("per_layer_config"):
        return {}
    section = fields.section("per_layer_config")
    if not all(re.fullmatch("[0-9]{1,9}", str(key)) for key in section.values):
        raise fields.malformed("per_layer_config", "keyed by layer numbers")
    return {int(key): section.section(key).values for key in section.values}


def _plain_layer(fields: Fields) -> AttentionLayer:
    d_model = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    kv_heads = fields.optional_count(KV_HEADS) or heads
    d_head = fields.optional_count(HEAD_DIM)
    try:
        d_head = head_width(d_model, heads, kv_heads, d_head)
    except ManyheadsError as error:
        culprit = "num_attention_heads" if d_head is None and d_model % heads else KV_HEADS
        raise ManyheadsError(f"the config's {fields.prefix}{culprit} cannot work: {error}") from None
    return AttentionLayer("", 0, d_model, heads, kv_heads, d_head, d_head)


def _latent_layer(fields: Fields) -> AttentionLayer:
    d_model = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    d_rope = fields.count("qk_rope_head_dim", least=0)
    latent = Latent(fields.count("kv_lora_rank"), fields.optional_count("q_lora_rank"), d_rope)
    d_head = fields.count("qk_nope_head_dim") + d_rope
    d_value = fields.count("v_head_dim")
    gate_width = d_value if fields.flag("mla_use_output_gate") else 0
    return AttentionLayer("", 0, d_model, heads, heads, d_head, d_value, latent=latent, gate_width=gate_width)


def _max_context(fields: Fields) -> int | None:
    for name in _CONTEXT_FIELDS:
        # Only a default and a warning rest on this, and some families write -1 for no limit.
        with suppress(ManyheadsError):
            return fields.count(name)
    return None
