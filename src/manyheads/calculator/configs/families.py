"""What transformers knows about each family and a config.json leaves unsaid."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from manyheads.calculator.configs import dialects, states
from manyheads.calculator.configs.dialects import FULL, LINEAR, Adjustment, Dialect, full_every

KV_HEADS = "num_key_value_heads"
HEAD_DIM = "head_dim"
LAYER_TYPES = "layer_types"
WINDOW = "sliding_window"
BIDIRECTIONAL = "use_bidirectional_attention"


@dataclass(frozen=True)
class Family:
    kind: Literal["decoder", "latent", "encoder", "bart", "t5", "recurrent"] = "decoder"
    # Fields that do not change this family's shapes, whatever the config says.
    ignores: tuple[str, ...] = ()
    # Fields whose absence means a number of the family's own, not "as many as the heads" or "none".
    needs: tuple[str, ...] = ()
    # Those numbers, for the families whose published configs rely on them.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    dialect: Dialect | None = None
    adjust: Adjustment | None = None
    # The fixed state of each linear-attention, state-space or convolution layer.
    state: states.StateReader | None = None
    state_in_every_layer: bool = False


_MHA = Family(ignores=(KV_HEADS, HEAD_DIM))
_LLAMA = Family()
_GQA = Family(needs=(KV_HEADS,))
_GQA_DIM = Family(needs=(KV_HEADS, HEAD_DIM))
_TYPED = Family(needs=(KV_HEADS, HEAD_DIM, LAYER_TYPES))
_GQA_TYPED = Family(needs=(KV_HEADS, LAYER_TYPES))
_LATENT = Family("latent", ignores=(KV_HEADS, HEAD_DIM), needs=("q_lora_rank",))
_ENCODER = Family("encoder", ignores=(KV_HEADS, HEAD_DIM))
_SEVEN_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
_GEMMA2 = {
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    KV_HEADS: 4,
    HEAD_DIM: 256,
    WINDOW: 4096,
}

_TABLE: dict[str, Family] = {
    # Every head has its own keys and values.
    "biogpt bloom codegen ctrl git gpt-sw3 gpt2 gpt_neo gpt_neox gpt_neox_japanese gptj opt "
    "persimmon xglm": _MHA,
    "modernbert-decoder": replace(_MHA, dialect=dialects.modernbert),
    # Grouped heads, with one kind of layer.
    "llama": Family(defaults=_SEVEN_B),
    "mistral": Family(defaults={**_SEVEN_B, KV_HEADS: 8, WINDOW: 4096}),
    "gemma": Family(ignores=(BIDIRECTIONAL,), needs=(KV_HEADS,), defaults={HEAD_DIM: 256}),
    "apertus apertus1p5_text arcee aria_text cohere diffllama flex_olmo granite granitemoe granitemoeshared "
    "hunyuan_v1_dense hunyuan_v1_moe hyperclovax jais2 nanochat nemotron olmo olmo2 phi phi3": _LLAMA,
    "olmoe": Family(ignores=(HEAD_DIM,)),
    "bitnet stablelm": Family(ignores=(HEAD_DIM,), needs=(KV_HEADS,)),
    "emu3_text_model ernie4_5_moe exaone mixtral phi4_multimodal phimoe starcoder2": _GQA,
    "ernie4_5 glm glm4 helium hy_v3 internlm3 iquestcoder ministral3 param2moe qwen3_vl_text "
    "sarvam_moe seed_oss solar_open": _GQA_DIM,
    "minimax_m2": replace(_GQA_DIM, dialect=dialects.numbered_kinds("attn_type_list", (LINEAR, FULL))),
    "minicpm5_moe": replace(_GQA_DIM, adjust=dialects.gated),
    "glm4_moe": replace(_GQA, dialect=dialects.rounded_down),
    "ministral": Family(needs=(KV_HEADS, WINDOW)),
    # Grouped heads in other words.
    "falcon RefinedWeb RefinedWebModel": replace(
        _MHA, defaults={"multi_query": True}, dialect=dialects.falcon
    ),
    "gpt_bigcode": replace(_MHA, defaults={"multi_query": True}, dialect=dialects.multi_query),
    "chatglm": replace(_MHA, dialect=dialects.chatglm),
    "dbrx": replace(_MHA, dialect=dialects.dbrx),
    "mpt": replace(_MHA, dialect=dialects.mpt),
    "deci nemotron-nas nemotron_nas": Family(dialect=dialects.deci),
    "openelm": Family(needs=(HEAD_DIM,), dialect=dialects.openelm),
    # The whole stack runs several times.
    "ouro": replace(_GQA, dialect=dialects.qwen, adjust=dialects.looped("total_ut_steps")),
    # Some layers have a window.
    "qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen2_5_omni_text": replace(
        _GQA, dialect=dialects.qwen
    ),
    "qwen3": Family(needs=(KV_HEADS,), defaults={HEAD_DIM: 128}, dialect=dialects.qwen),
    "qwen2_moe": replace(_GQA, dialect=dialects.qwen2_moe),
    "qwen3_moe qwen3_vl_moe_text qwen3_omni_moe_text": replace(_GQA, dialect=dialects.qwen3_moe),
    "smollm3": replace(_GQA, dialect=dialects.smollm3),
    "gemma2 vaultgemma": Family(ignores=(BIDIRECTIONAL,), defaults=_GEMMA2, dialect=full_every(2)),
    "gemma3_text": Family(defaults=_GEMMA2, dialect=full_every(6, "sliding_window_pattern")),
    "gemma3n_text": replace(_GQA_DIM, dialect=full_every(5), adjust=dialects.shared_cache),
    "gemma4_text gemma4_unified_text": replace(
        _GQA_DIM, dialect=dialects.gemma4, adjust=dialects.shared_cache
    ),
    "gpt_oss": replace(_GQA_DIM, dialect=full_every(2)),
    "cohere2": Family(ignores=(HEAD_DIM,), dialect=full_every(4, "sliding_window_pattern")),
    "olmo3": Family(dialect=full_every(4)),
    "afmoe": Family(
        needs=(HEAD_DIM,), dialect=full_every(4, "global_attn_every_n_layers"), adjust=dialects.gated
    ),
    "llama4_text": replace(_GQA_DIM, defaults={"attention_chunk_size": 8192}, dialect=dialects.llama4),
    "cohere2_moe cwm flint kolibri1 lara_mini mellum minimax_m3_vl_text": _TYPED,
    "exaone4 exaone_moe": replace(_GQA, dialect=dialects.exaone),
    "dots1 granite_swa granitemoe_swa": _GQA_TYPED,
    "ergo": Family(ignores=(HEAD_DIM,), needs=(KV_HEADS, LAYER_TYPES)),
    "beam": replace(_TYPED, adjust=dialects.gated),
    "mimo_v2_flash": replace(_TYPED, dialect=dialects.mimo_layers, adjust=dialects.mimo),
    # Hybrids: most layers keep a state of fixed size.
    "qwen3_next qwen3_5_text qwen3_5_moe_text": replace(
        _GQA_DIM,
        dialect=full_every(4, "full_attention_interval", others=LINEAR),
        adjust=dialects.gated,
        state=states.delta_net,
    ),
    "olmo_hybrid": replace(_GQA_TYPED, state=states.delta_net),
    "minimax minimax_m1 minimax_text_01": replace(
        _GQA_TYPED, dialect=dialects.numbered_kinds("attn_type_list", (LINEAR, FULL)), state=states.lightning
    ),
    "granitemoehybrid": replace(_GQA_TYPED, dialect=dialects.granite_hybrid, state=states.bamba),
    "bamba": replace(_GQA, dialect=dialects.attention_at("attn_layer_indices"), state=states.bamba),
    "falcon_h1": replace(_GQA, state=states.bamba, state_in_every_layer=True),
    "lfm2_moe": replace(_GQA_TYPED, state=states.lfm2),
    "lfm2": replace(_GQA, dialect=dialects.attention_at("full_attn_idxs"), state=states.lfm2),
    "jamba": replace(_GQA, dialect=dialects.jamba, state=states.jamba),
    "nemotron_h": replace(_GQA, dialect=dialects.nemotron_h, state=states.nemotron_h),
    "recurrent_gemma": Family(ignores=(HEAD_DIM,), dialect=dialects.recurrent_gemma, state=states.griffin),
    # No attention at all.
    "falcon_mamba mamba": Family("recurrent", state=states.mamba, state_in_every_layer=True),
    "mamba2": Family("recurrent", state=states.mamba2, state_in_every_layer=True),
    "rwkv xlstm": Family("recurrent", state_in_every_layer=True),
    # Latent attention.
    "axk1 deepseek_v2 deepseek_v3 glm4_moe_lite kimi_k2 minicpm3 mistral4 sarvam_mla youtu": _LATENT,
    "deepseek_v32 glm_moe_dsa": replace(_LATENT, adjust=dialects.indexed),
    "kimi_linear": replace(_LATENT, dialect=dialects.kimi_linear, state=states.kimi_delta),
    "longcat_flash": replace(_LATENT, dialect=dialects.longcat),
    # Encoders, unless the config says is_decoder.
    "beit bert bert-generation camembert clip_text_model clip_vision_model data2vec-text deberta "
    "deberta-v2 deit dinov2 distilbert electra ernie esm hubert layoutlm megatron-bert mpnet rembert roberta "
    "roberta-prelayernorm roc_bert roformer vit vit_mae wav2vec2 xlm-roberta "
    "xlm-roberta-xl": _ENCODER,
    "eurobert": Family("encoder"),
    "albert": replace(_ENCODER, adjust=dialects.albert),
    "modernbert": replace(_ENCODER, dialect=dialects.modernbert),
    # Encoder-decoders.
    "bart bigbird_pegasus blenderbot blenderbot-small fsmt m2m_100 marian mbart mvp nllb-moe pegasus "
    "pegasus_x plbart speech_to_text whisper": Family("bart", ignores=(KV_HEADS, HEAD_DIM)),
    "longt5 mt5 pop2piano switch_transformers t5 umt5": Family("t5", ignores=(KV_HEADS, HEAD_DIM)),
}
FAMILIES = {name: family for names, family in _TABLE.items() for name in names.split()}

# Fields that only look as if they changed the count: they repeat another, or shape what keeps no cache.
_HARMLESS = {
    "bigbird_pegasus pegasus_x minimax": "attention_type block_size num_random_blocks stagger_local_blocks",
    "longt5": "local_radius global_block_size encoder_attention_type",
    "cohere2": "layer_switch use_parallel_block",
    "deberta deberta-v2": "share_att_key attention_head_size",
    "falcon": "num_kv_heads num_ln_in_parallel_attn",
    "gemma4_text gemma4_unified_text": "num_global_key_value_heads",
    "gpt_neo": "attention_types attention_layers window_size",  # its cache keeps every token
    "hunyuan_v1_dense hunyuan_v1_moe": "attention_head_dim",
    "kimi_linear longcat_flash": "mla_use_nope attention_method",
    "lfm2 lfm2_moe": "block_dim block_use_swiglu",
    "minimax_m3_vl_text": "index_n_heads index_head_dim index_block_size index_topk_blocks index_local_blocks",
    "qwen3_next qwen3_5_text qwen3_5_moe_text": "attn_output_gate",
    "beit vit_mae wav2vec2": "use_auxiliary_head decoder_num_attention_heads decoder_num_hidden_layers "
    "num_adapter_layers",
}
HARMLESS = {name: fields.split() for names, fields in _HARMLESS.items() for name in names.split()}

# Their configs look like Llama's, but their attention is not.
IRREGULAR = frozenset({"csm_depth_decoder_model", "deepseek_ocr2_encoder", "doge", "moshi", "zaya"})
