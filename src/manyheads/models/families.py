"""The family table. A row declares where a kind of model keeps its attention, and all that the attention does."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

BUNDLED_PREFIX = "manyheads_"


@dataclass(frozen=True)
class AttentionSpec:
    """Where one kind of attention is. Paths start at a block, except where a comment says otherwise."""

    blocks: tuple[str, ...]  # from the base model; the first that exists is taken
    attention: str
    qkv: tuple[str, ...]  # from the attention module; a single name is a fused projection
    out: str
    norm: str  # before the attention in a pre-norm family ("" if none is), after the residual sum in a post-norm one
    final_norm: str | None = None  # from the blocks' parent
    out_norm: str | None = None  # between the attention's output and the residual stream
    embedding_norm: str | None = None  # from the base model: the first norm of a post-norm stream
    mlp: tuple[str, ...] = ()  # the modules of the MLP that follows, in the order in which they run
    experts: str | None = None  # in place of `mlp`: a mixture of experts, with its router
    mlp_norm: str | None = None  # before the MLP, in a pre-norm decoder
    mlp_out_norm: str | None = None  # between the MLP's output and the residual stream
    gated_mlp_out: str | None = None  # in a gated MLP, the projection that reads the product
    interleaved: bool = False  # the fused projection holds q, k, v for each head in turn
    stack: str = ""
    causal: bool = False  # it is, though the attention module does not say so


@dataclass(frozen=True)
class Traits:
    """What an attention module computes. Strings are paths from the module, and None means that it has no such thing.

    A bundled checkpoint's record holds a copy, so the names of these fields are a saved format.
    """

    d_head: str = "head_dim"
    scaling: str | None = "scaling"  # without one, scores are divided by the square root of d_head
    qk_norms: tuple[str, str] | None = None
    norm_across_heads: bool = False  # QK-norm covers all heads at once, not each head
    rotary: Literal["full", "half"] | None = None  # "half": cos and sin come once for each pair of dimensions
    rotary_if: str | None = None  # where only some layers have RoPE
    softcap: str | None = None
    window: str | None = None
    sinks: str | None = None  # a learned logit for each head, which takes a share of every softmax
    output_gate: bool = False  # the query projection also gives a gate on each head's output
    dropout: str | None = "attention_dropout"  # the rate on the pattern
    output_dropout: str | None = None  # a module after the output projection
    position_bias: Literal["own", "given"] | None = None  # made by the first layer, or passed in by the stack
    mask_argument: str = "attention_mask"
    uses_interface: bool = (
        True  # it calls transformers' attention function, and has a config to choose one by
    )


@dataclass(frozen=True)
class Twin:
    """Another family that computes the same function, and whose config can state a shape that this one's cannot."""

    model_type: str
    unless: tuple[str, ...]  # config fields that rule it out
    settings: dict[str, Any] = field(hash=False)  # for the twin's config
    mask_buffer: str | None = None  # a causal mask that the twin's base model holds


@dataclass(frozen=True)
class Family:
    specs: tuple[AttentionSpec, ...]
    traits: Traits
    pre_norm: bool | str = True  # or the config field that says so
    grouped: bool = False  # the attention module says how many heads read each KV head
    free_head_count: bool = False  # the config has fields for heads, KV heads and d_head
    only_if: str | None = None  # a config field without which the weights are laid out otherwise
    no_attention_in: str | None = (
        None  # in a hybrid, the entry of `layer_types` for a block without attention
    )
    mixture_of_experts: bool = False
    residual_scale: str | None = None  # the config field: a factor on all that a block adds to the stream
    logit_divisor: str | None = None  # the config field
    parallel_if: str | None = None  # a config field that makes the attention and the MLP read the same stream
    logit_softcap: str | None = None  # the config field
    gated_mlp_if: str | None = None  # a config field without which the MLP is not gated
    rms_epsilon: str = "rms_norm_eps"  # the config field, where the norms are RMSNorm
    layer_scale: str | None = None  # where `out_norm` only scales each channel: the parameter that does
    zero_centred_norms: bool = False  # a norm stores its scale's distance from one
    rotary_by_layer_type: bool = False  # local and global layers turn at different rates
    embedding_projections: tuple[str, str] | None = None  # from the blocks' parent: into the stream, and out
    position_bias_table: str | None = None  # an embedding with a column for each head, which layers share
    head_count_field: str | None = (
        None  # in the config, where that table makes all layers keep the same heads
    )
    twin: Twin | None = None


def _llama_like(traits: Traits, spec: AttentionSpec | None = None, **others: Any) -> Family:
    return replace(Family((spec or _LLAMA,), traits, grouped=True, free_head_count=True), **others)


_QKV = ("q_proj", "k_proj", "v_proj")
_TWO_LAYER_MLP = ("fc1", "activation_fn", "fc2")
_ROPE = Traits(rotary="full")
_LAYER_WINDOW = replace(_ROPE, window="sliding_window")
_MODEL_WINDOW = replace(_ROPE, window="config.sliding_window")
_QK_NORM = replace(_LAYER_WINDOW, qk_norms=("q_norm", "k_norm"))
_BERT_TRAITS = Traits(d_head="attention_head_size", dropout="dropout.p")

# A vision-language model keeps its text model under one of the last two.
_DECODER_BLOCKS = ("layers", "language_model.layers", "text_model.layers")
_LLAMA = AttentionSpec(
    _DECODER_BLOCKS,
    "self_attn",
    _QKV,
    "self_attn.o_proj",
    "input_layernorm",
    "norm",
    mlp=("mlp",),
    mlp_norm="post_attention_layernorm",
    gated_mlp_out="mlp.down_proj",
)
_GEMMA2 = replace(
    _LLAMA,
    out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)
_GPT2 = AttentionSpec(
    ("h",), "attn", ("c_attn",), "attn.c_proj", "ln_1", "ln_f", mlp=("mlp",), mlp_norm="ln_2"
)
_NEOX = AttentionSpec(
    ("layers",),
    "attention",
    ("query_key_value",),
    "attention.dense",
    "input_layernorm",
    "final_layer_norm",
    mlp=("mlp",),
    mlp_norm="post_attention_layernorm",
    interleaved=True,
)
_OPT = AttentionSpec(
    ("decoder.layers",),
    "self_attn",
    _QKV,
    "self_attn.out_proj",
    "self_attn_layer_norm",
    "final_layer_norm",
    mlp=_TWO_LAYER_MLP,
    mlp_norm="final_layer_norm",
)
_BERT = AttentionSpec(
    ("encoder.layer",),
    "attention.self",
    ("query", "key", "value"),
    "attention.output.dense",
    "attention.output.LayerNorm",
    mlp=("intermediate", "output.dense"),
    embedding_norm="embeddings.LayerNorm",
)
_DISTILBERT = AttentionSpec(
    ("transformer.layer",),
    "attention",
    ("q_lin", "k_lin", "v_lin"),
    "attention.out_lin",
    "sa_layer_norm",
    mlp=("ffn",),
    embedding_norm="embeddings.LayerNorm",
)


def _bart_spec(stack: str, side: str, attention: str) -> AttentionSpec:
    paths = attention, _QKV, f"{attention}.out_proj", f"{attention}_layer_norm"
    return AttentionSpec(
        (f"{side}.layers",),
        *paths,
        embedding_norm=f"{side}.layernorm_embedding",
        mlp=() if stack == "dec" else _TWO_LAYER_MLP,
        stack=stack,
    )


def _t5_spec(stack: str, side: str, sublayer: int, name: str) -> AttentionSpec:
    attention = f"layer.{sublayer}.{name}"
    paths = attention, ("q", "k", "v"), f"{attention}.o", f"layer.{sublayer}.layer_norm", "final_layer_norm"
    spec = AttentionSpec((f"{side}.block",), *paths, stack=stack)
    mlp = f"layer.{sublayer + 1}.DenseReluDense"
    return spec if stack == "dec" else replace(spec, mlp=(mlp,), gated_mlp_out=f"{mlp}.wo")


# A router takes whole batches, and may return its scores too, so such an MLP cannot be run as a plain step.
_EXPERTS = replace(_LLAMA, mlp=(), experts="mlp")
_OLMO = replace(
    _LLAMA,
    norm="",
    out_norm="post_attention_layernorm",
    mlp_norm=None,
    mlp_out_norm="post_feedforward_layernorm",
)
_LFM2 = AttentionSpec(
    _DECODER_BLOCKS,
    "self_attn",
    _QKV,
    "self_attn.out_proj",
    "operator_norm",
    "embedding_norm",
    mlp=("feed_forward",),
    mlp_norm="ffn_norm",
)
_MODERNBERT = AttentionSpec(
    ("layers",),
    "attn",
    ("Wqkv",),
    "attn.Wo",
    "attn_norm",
    "final_norm",
    mlp=("mlp",),
    mlp_norm="mlp_norm",
    gated_mlp_out="mlp.Wo",
)
_MPNET = replace(
    _BERT, attention="attention.attn", qkv=("q", "k", "v"), out="attention.attn.o", norm="attention.LayerNorm"
)

_VIT = AttentionSpec(
    ("layers",),
    "attention",
    _QKV,
    "attention.o_proj",
    "layernorm_before",
    "layernorm",
    mlp=("mlp",),
    mlp_norm="layernorm_after",
)
_DINOV2 = replace(
    _VIT,
    blocks=("encoder.layer",),
    norm="norm1",
    final_norm=None,
    out_norm="layer_scale1",
    mlp_norm="norm2",
    mlp_out_norm="layer_scale2",
)
_CLIP_TRAITS = Traits(scaling="scale", dropout="dropout")


def _clip_spec(tower: str, stack: str, *other_blocks: str) -> AttentionSpec:
    blocks = (f"{tower}_model.encoder.layers", *other_blocks)
    paths = "self_attn", _QKV, "self_attn.out_proj", "layer_norm1"
    return AttentionSpec(
        blocks, *paths, mlp=("mlp",), mlp_norm="layer_norm2", stack=stack, causal=tower == "text"
    )


def _whisper_spec(stack: str, side: str, attention: str) -> AttentionSpec:
    return replace(_bart_spec(stack, side, attention), embedding_norm=None, final_norm="layer_norm")


_QWEN3_5_FAMILY = _llama_like(
    replace(_QK_NORM, window=None, output_gate=True),
    zero_centred_norms=True,
    no_attention_in="linear_attention",
)
_GEMMA3_FAMILY = _llama_like(_QK_NORM, _GEMMA2, zero_centred_norms=True, rotary_by_layer_type=True)
_BERT_FAMILY = Family((_BERT,), _BERT_TRAITS, pre_norm=False)

FAMILIES = {
    "gpt2": Family(
        (_GPT2,),
        Traits(dropout="attn_dropout.p", output_dropout="resid_dropout"),
        twin=Twin("gpt_bigcode", ("scale_attn_by_inverse_layer_idx",), {"multi_query": True}, "bias"),
    ),
    "gpt_bigcode": Family(
        (_GPT2,),
        Traits(dropout="attn_dropout", output_dropout="resid_dropout"),
        grouped=True,
        only_if="multi_query",
    ),
    "gpt_neox": Family((_NEOX,), replace(_ROPE, d_head="head_size"), parallel_if="use_parallel_residual"),
    "opt": Family(
        (_OPT,),
        Traits(dropout="dropout"),
        pre_norm="do_layer_norm_before",
        embedding_projections=("project_in", "project_out"),
    ),
    # A Llama without biases is a Mistral without a window, and Mistral takes any number of heads.
    "llama": _llama_like(
        _ROPE, twin=Twin("mistral", ("attention_bias", "mlp_bias"), {"sliding_window": None})
    ),
    "mistral": _llama_like(_MODEL_WINDOW),
    "qwen2": _llama_like(_LAYER_WINDOW),
    "qwen3": _llama_like(_QK_NORM),
    "gemma2": _llama_like(
        replace(_LAYER_WINDOW, softcap="config.attn_logit_softcapping"),
        _GEMMA2,
        zero_centred_norms=True,
        logit_softcap="final_logit_softcapping",
    ),
    "gemma3_text": replace(_GEMMA3_FAMILY, logit_softcap="final_logit_softcapping"),
    "gemma3": _GEMMA3_FAMILY,
    "phi3": _llama_like(_MODEL_WINDOW, replace(_LLAMA, qkv=("qkv_proj",))),
    "smollm3": _llama_like(replace(_LAYER_WINDOW, rotary_if="use_rope")),
    "granite": _llama_like(_ROPE, residual_scale="residual_multiplier", logit_divisor="logits_scaling"),
    "gemma": _llama_like(_ROPE, zero_centred_norms=True),
    "mixtral": _llama_like(_MODEL_WINDOW, _EXPERTS, mixture_of_experts=True),
    "qwen3_moe": _llama_like(_QK_NORM, _EXPERTS, mixture_of_experts=True),
    "olmo2": _llama_like(replace(_QK_NORM, norm_across_heads=True, window=None), _OLMO),
    "olmo3": _llama_like(replace(_QK_NORM, norm_across_heads=True), _OLMO, rotary_by_layer_type=True),
    "gpt_oss": _llama_like(
        replace(_LAYER_WINDOW, rotary="half", sinks="sinks"), _EXPERTS, mixture_of_experts=True
    ),
    "qwen3_5": _QWEN3_5_FAMILY,
    "qwen3_5_text": _QWEN3_5_FAMILY,
    "lfm2": _llama_like(
        replace(_ROPE, qk_norms=("q_layernorm", "k_layernorm"), dropout=None),
        _LFM2,
        rms_epsilon="norm_eps",
        no_attention_in="conv",
    ),
    "modernbert": Family(
        (_MODERNBERT,),
        replace(_LAYER_WINDOW, scaling=None, output_dropout="out_drop"),
        rotary_by_layer_type=True,
    ),
    "mpnet": Family(
        (_MPNET,),
        replace(_BERT_TRAITS, scaling=None, position_bias="given", uses_interface=False),
        pre_norm=False,
    ),
    "bert": _BERT_FAMILY,
    "roberta": _BERT_FAMILY,
    "xlm-roberta": _BERT_FAMILY,
    "distilbert": Family((_DISTILBERT,), _BERT_TRAITS, pre_norm=False),
    "t5": Family(
        (
            _t5_spec("enc", "encoder", 0, "SelfAttention"),
            _t5_spec("dec", "decoder", 0, "SelfAttention"),
            _t5_spec("cross", "decoder", 1, "EncDecAttention"),
        ),
        Traits(d_head="key_value_proj_dim", dropout="dropout", position_bias="own", mask_argument="mask"),
        gated_mlp_if="is_gated_act",
        rms_epsilon="layer_norm_epsilon",
        position_bias_table="relative_attention_bias",
        head_count_field="num_heads",
    ),
    "bart": Family(
        (
            _bart_spec("enc", "encoder", "self_attn"),
            _bart_spec("dec", "decoder", "self_attn"),
            _bart_spec("cross", "decoder", "encoder_attn"),
        ),
        Traits(dropout="dropout"),
        pre_norm=False,
    ),
    "vit": Family((_VIT,), Traits()),
    "dinov2": Family((_DINOV2,), Traits(), layer_scale="lambda1"),
    "clip": Family((_clip_spec("vision", "vision"), _clip_spec("text", "text")), _CLIP_TRAITS),
    "clip_vision_model": Family((_clip_spec("vision", "", "encoder.layers"),), _CLIP_TRAITS),
    "clip_text_model": Family((_clip_spec("text", "", "encoder.layers"),), _CLIP_TRAITS),
    "whisper": Family(
        (
            _whisper_spec("enc", "encoder", "self_attn"),
            _whisper_spec("dec", "decoder", "self_attn"),
            _whisper_spec("cross", "decoder", "encoder_attn"),
        ),
        Traits(dropout="dropout"),
    ),
}


def is_bundled(config: Any) -> bool:
    """By its class, since a bundled Whisper's own `model_type` is the stock one."""
    return type(config).model_type.startswith(BUNDLED_PREFIX)


def family_named(model_type: str, text_model_type: str | None) -> Family | None:
    """A vision-language model without a row of its own has that of the decoder inside it."""
    inner = FAMILIES.get(text_model_type or "")
    is_decoder = inner is not None and inner.specs[0].blocks == _DECODER_BLOCKS
    return FAMILIES.get(family_name(model_type), inner if is_decoder else None)


def family_name(model_type: str) -> str:
    """The stock `model_type`, also for a checkpoint in the bundled format."""
    return model_type.removeprefix(BUNDLED_PREFIX)
