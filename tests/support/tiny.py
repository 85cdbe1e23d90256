"""Tiny random models of every family, and a tokenizer for them, all built in memory."""

from contextlib import contextmanager
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from manyheads.data.prose import built_in_prose
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model

VOCABULARY, PAD, BOS, EOS = 512, 1, 0, 2
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 160}
_WIDE = _SHAPE | {"intermediate_size": 48}
_GROUPED = _WIDE | {"num_key_value_heads": 2, "head_dim": 8}

SETTINGS = {
    "gpt2": _SHAPE,
    "gpt_bigcode": _SHAPE,
    "gpt_neox": _WIDE
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}},
    "opt": _SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 5},
    "qwen2": _WIDE | {"num_key_value_heads": 2},
    "qwen3": _GROUPED | {"head_dim": 12},
    "gemma2": _GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 6},
    "gemma3_text": _GROUPED
    | {
        "sliding_window": 5,
        "query_pre_attn_scalar": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": _WIDE | {"num_key_value_heads": 2},
    "bert": _WIDE,
    "roberta": _WIDE,
    "xlm-roberta": _WIDE,
    "distilbert": _SHAPE | {"hidden_dim": 48},
    "t5": {
        "d_model": 32,
        "d_kv": 6,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": PAD,
    },
    "bart": {"d_model": 32, "max_position_embeddings": 160}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LOCAL_THEN_GLOBAL = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN3_5 = _GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "attention_bias": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    **{f"linear_{side}_head_dim": 8 for side in ("key", "value")},
    **{f"linear_num_{side}_heads": 2 for side in ("key", "value")},
}
# Only the family contract runs over these, so that the slower tests stay as they are.
MORE_SETTINGS = {
    "smollm3": _GROUPED | {"no_rope_layer_interval": 2},
    "granite": _GROUPED
    | {
        "attention_multiplier": 0.5,
        "residual_multiplier": 0.3,
        "embedding_multiplier": 2.0,
        "logits_scaling": 3.0,
    },
    "gemma": _GROUPED,
    "mixtral": _GROUPED | _EXPERTS | {"sliding_window": 5},
    "qwen3_moe": _GROUPED | _EXPERTS | {"moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "olmo2": _WIDE | {"num_key_value_heads": 2},
    "olmo3": _WIDE | _LOCAL_THEN_GLOBAL,
    "gpt_oss": _GROUPED | _EXPERTS | {"sliding_window": 5},
    "qwen3_5_text": _QWEN3_5,
    "lfm2": _WIDE
    | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "modernbert": _WIDE
    | {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": BOS, "sep_token_id": EOS},
    "mpnet": _WIDE,
}
FAMILIES = list(SETTINGS)
ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert"]
MORE_ENCODERS = ["modernbert", "mpnet"]
ENCODER_DECODERS = ["t5", "bart"]
DECODERS = [family for family in FAMILIES if family not in ENCODERS + ENCODER_DECODERS]


def tiny_model(family, auto=None, backend=None, seed=0, **overrides):
    """A model whose patterns are far from uniform and whose biases and norms are far from their defaults."""
    auto = auto or (
        "ForMaskedLM"
        if family in (*ENCODERS, *MORE_ENCODERS)
        else "ForSeq2SeqLM"
        if family in ENCODER_DECODERS
        else "ForCausalLM"
    )
    config = transformers.AutoConfig.for_model(
        family, **(_IDS | (SETTINGS | MORE_SETTINGS).get(family, _WIDE) | overrides)
    )
    auto_class = getattr(transformers, "AutoModel" + auto.removeprefix("Base"))
    return shaken(lambda: auto_class.from_config(config, attn_implementation=backend), seed)


def shaken(build, seed=0):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = build()
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
            else:
                parameter.normal_(0, 0.15)
    return model.eval()


def deep_model(family, **overrides):
    """With four layers, so that each kind of layer comes twice."""
    settings = (SETTINGS | MORE_SETTINGS)[family]
    deeper = {name: 4 for name in settings if name.endswith("_layers") and settings[name] == 2}
    deeper.pop("global_attn_every_n_layers", None)
    if "layer_types" in settings:
        deeper["layer_types"] = 2 * settings["layer_types"]
    return tiny_model(family, **deeper | overrides)


def tiny_multimodal_qwen():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=_QWEN3_5 | _IDS, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config).eval()


def tiny_multimodal_gemma():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=SETTINGS["gemma3_text"] | _IDS, vision_config=vision)
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def tiny_multimodal_llama():
    """It has no row of its own in the family table."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SETTINGS["llama"] | _IDS | {"model_type": "llama"}
    config = transformers.Idefics3Config(text_config=text, vision_config=vision, pad_token_id=PAD)
    return transformers.Idefics3ForConditionalGeneration(config).eval()


@cache
def _trained_pieces():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "<pad>", "</s>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(prose(), trainer)
    return tokenizer.to_str()


def tiny_tokenizer(family="gpt2"):
    """Byte-level, with the family's habit of adding special tokens. A decoder's has no pad token."""
    if family in MORE_SETTINGS:
        family = "bert" if family in MORE_ENCODERS else "llama"
    tokenizer = Tokenizer.from_str(_trained_pieces())
    default_specials = (
        "$A"
        if family in ("gpt2", "gpt_bigcode", "gpt_neox")
        else "<s> $A"
        if family in DECODERS
        else "<s> $A </s>"
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>" if family == "t5" else default_specials,
        pair=f"{default_specials} $B:1 </s>:1",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )
    extra = {} if family in DECODERS else {"pad_token": "<pad>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", **extra
    )


def prose():
    return [record.text for record in built_in_prose() if record.text.strip()]


def tiny_inputs(model, length=9, seed=0):
    """Two rows, the second padded on the right."""
    ids = torch.randint(4, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed))
    ids[1, -2:] = PAD
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :4].flip(0)
    return inputs


@contextmanager
def tiny_hooked(family, auto=None, **overrides):
    with open_model(tiny_model(family, auto, **overrides), tiny_tokenizer(family), LoadOptions()) as hooked:
        yield hooked


def tiny_folder(folder, family, auto=None, **overrides):
    tiny_model(family, auto, **overrides).save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    return folder
