"""The family table: where each kind of model keeps its attention weights. A new family is one row."""

from dataclasses import dataclass, replace

BUNDLED_PREFIX = "manyheads_"


@dataclass(frozen=True)
class AttentionSpec:
    """One kind of attention in a family. Paths start at a block, except where a comment says otherwise."""

    blocks: tuple[str, ...]  # from the base model; the first that exists is taken
    attention: str
    qkv: tuple[str, ...]  # from the attention module; a single name is a fused projection
    out: str
    norm: str  # before the attention in a pre-norm family, after the residual sum in a post-norm one
    final_norm: str | None = None  # from the blocks' parent
    out_norm: str | None = None  # between the attention's output and the residual stream
    interleaved: bool = False  # the fused projection holds q, k, v for each head in turn
    stack: str = ""


@dataclass(frozen=True)
class Family:
    specs: tuple[AttentionSpec, ...]
    pre_norm: bool | str = True  # or the config field that says so
    rope: bool = False
    free_head_count: bool = False  # the config has fields for heads, KV heads and d_head
    only_if: str | None = None  # a config field without which the weights are laid out otherwise


_QKV = ("q_proj", "k_proj", "v_proj")
_LLAMA = AttentionSpec(("layers",), "self_attn", _QKV, "self_attn.o_proj", "input_layernorm", "norm")
_GEMMA = replace(_LLAMA, blocks=("layers", "language_model.layers"), out_norm="post_attention_layernorm")
_PHI3 = replace(_LLAMA, qkv=("qkv_proj",))
_GPT2 = AttentionSpec(("h",), "attn", ("c_attn",), "attn.c_proj", "ln_1", "ln_f")
_NEOX = AttentionSpec(
    ("layers",),
    "attention",
    ("query_key_value",),
    "attention.dense",
    "input_layernorm",
    "final_layer_norm",
    interleaved=True,
)
_BART = AttentionSpec(("decoder.layers",), "self_attn", _QKV, "self_attn.out_proj", "self_attn_layer_norm")
_OPT = replace(_BART, final_norm="final_layer_norm")
_BERT = AttentionSpec(
    ("encoder.layer",),
    "attention.self",
    ("query", "key", "value"),
    "attention.output.dense",
    "attention.output.LayerNorm",
)
_DISTILBERT = AttentionSpec(
    ("transformer.layer",), "attention", ("q_lin", "k_lin", "v_lin"), "attention.out_lin", "sa_layer_norm"
)
_BART_SPECS = (
    replace(_BART, blocks=("encoder.layers",), stack="enc"),
    replace(_BART, stack="dec"),
    AttentionSpec(
        _BART.blocks, "encoder_attn", _QKV, "encoder_attn.out_proj", "encoder_attn_layer_norm", stack="cross"
    ),
)
_T5_SPECS = tuple(
    AttentionSpec(
        (f"{side}.block",),
        f"{part}.{module}",
        ("q", "k", "v"),
        f"{part}.{module}.o",
        f"{part}.layer_norm",
        "final_layer_norm",
        stack=stack,
    )
    for stack, side, part, module in (
        ("enc", "encoder", "layer.0", "SelfAttention"),
        ("dec", "decoder", "layer.0", "SelfAttention"),
        ("cross", "decoder", "layer.1", "EncDecAttention"),
    )
)

FAMILIES = {
    "gpt2": Family((_GPT2,)),
    "gpt_bigcode": Family((_GPT2,), only_if="multi_query"),
    "gpt_neox": Family((_NEOX,), rope=True),
    "opt": Family((_OPT,), pre_norm="do_layer_norm_before"),
    "llama": Family((_LLAMA,), rope=True, free_head_count=True),
    "mistral": Family((_LLAMA,), rope=True, free_head_count=True),
    "qwen2": Family((_LLAMA,), rope=True, free_head_count=True),
    "qwen3": Family((_LLAMA,), rope=True, free_head_count=True),
    "gemma2": Family((_GEMMA,), rope=True, free_head_count=True),
    "gemma3_text": Family((_GEMMA,), rope=True, free_head_count=True),
    "gemma3": Family((_GEMMA,), rope=True, free_head_count=True),
    "phi3": Family((_PHI3,), rope=True, free_head_count=True),
    "bert": Family((_BERT,), pre_norm=False),
    "roberta": Family((_BERT,), pre_norm=False),
    "xlm-roberta": Family((_BERT,), pre_norm=False),
    "distilbert": Family((_DISTILBERT,), pre_norm=False),
    "t5": Family(_T5_SPECS),
    "bart": Family(_BART_SPECS, pre_norm=False),
}


def family_name(model_type: str) -> str:
    """The stock `model_type`, also for a checkpoint in the bundled format."""
    return model_type.removeprefix(BUNDLED_PREFIX)
