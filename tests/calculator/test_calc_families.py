"""calc against transformers itself. MANYHEADS_ALL_FAMILIES=1 takes every family that is installed."""

import copy
import os
import re

import pytest
import torch
import transformers
from calculator.allocated import CLASSES, allocated, allocated_state, matrix_weights, predicted

from manyheads.calculator.configs.describe import describe_attention
from manyheads.calculator.configs.families import FAMILIES
from manyheads.errors import ManyheadsError

EVERY_FAMILY = bool(os.environ.get("MANYHEADS_ALL_FAMILIES"))
USUAL = """
    bart bloom cohere2 dbrx deepseek_v2 falcon gemma gemma2 gemma3 gemma3n_text gemma4_text gpt2 gpt_bigcode
    gpt_neo gpt_neox gpt_oss gptj granitemoehybrid jamba lfm2 llama llama4_text llava marian mistral mixtral
    modernbert-decoder mpt nemotron_h olmo2 olmo3 opt phi phi3 qwen2 qwen3 qwen3_moe
    recurrent_gemma smollm3 stablelm starcoder2 t5 whisper xglm
"""
IRREGULAR = "deepseek_v4 doge dory hrm_text jetmoe laguna lfm3 mllama prophetnet reformer t5gemma zamba2 zaya"
ENCODERS = "albert bert deberta-v2 distilbert electra modernbert mpnet roberta vit wav2vec2"

# These families' default configs do not run.
REPAIRS = {
    "bamba": {"attn_layer_indices": [3, 9]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "kimi_linear": {
        "linear_attn_config": {"full_attn_layers": [4], "kda_layers": [1, 2, 3]},
        "num_hidden_layers": 4,
    },
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 64},
    "nemotron": {"num_key_value_heads": 8},
    "nllb-moe": {"decoder_sparse_step": 0},
}
WINDOW_ON = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 3, "num_hidden_layers": 8}
SHORT = {"num_hidden_layers": 2}
VARIANTS = [
    ("bart", {"decoder_attention_heads": 4, "decoder_layers": 2}),
    ("bert", {**SHORT, "is_decoder": True}),
    ("deepseek_v3", {**SHORT, "q_lora_rank": None}),
    ("deepseek_v32", SHORT),
    ("falcon", {**SHORT, "multi_query": False}),
    ("falcon", {**SHORT, "new_decoder_architecture": True, "num_attention_heads": 8, "num_kv_heads": 2}),
    ("gemma4_text", {"num_hidden_layers": 8, "attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("glm_moe_dsa", {**SHORT, "indexer_types": ["full", "shared"]}),
    ("gpt2", {"n_layer": 2, "num_key_value_heads": 1, "head_dim": 8}),
    ("gpt_bigcode", {"n_layer": 2, "multi_query": False}),
    ("llama", {**SHORT, "num_key_value_heads": 2, "head_dim": 48}),
    ("mimo_v2_flash", {"num_hidden_layers": 3}),
    ("mistral", {**SHORT, "sliding_window": None}),
    ("phi3", {**SHORT, "sliding_window": 2047}),
    ("qwen3_next", {"num_hidden_layers": 4}),
    ("qwen2", WINDOW_ON),
    ("qwen2_moe", WINDOW_ON),
    ("qwen3_moe", WINDOW_ON),
    ("smollm3", WINDOW_ON),
    ("t5", {"num_decoder_layers": 2, "d_kv": 24}),
]


def config_of(family, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(REPAIRS.get(family, {}) | changes))


def listed(kinds, usual):
    every = [name for name, family in FAMILIES.items() if family.kind in kinds]
    return [name for name in every if name in transformers.CONFIG_MAPPING] if EVERY_FAMILY else usual.split()


@pytest.mark.parametrize("family", USUAL.split())
def test_a_default_config_gives_the_cache_and_weights_that_transformers_allocates(family):
    config = config_of(family)
    truth = allocated(config)
    assert truth[0]
    assert predicted(describe_attention(config.to_dict())) == truth


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_so_does_a_changed_one(family, changes):
    config = config_of(family, **changes)
    truth = allocated(config)
    assert truth[0]
    assert predicted(describe_attention(config.to_dict())) == truth
    # The form of a published file: what was set, and nothing that transformers derives from it.
    published = {**config.to_dict(), **changes, "layer_types": None}
    if "layer_types" not in FAMILIES[family].needs:
        assert predicted(describe_attention(published)) == truth


@pytest.mark.parametrize("family", sorted(CLASSES) if EVERY_FAMILY else IRREGULAR.split())
def test_a_family_is_right_or_refused_by_a_field(family):
    try:
        config = config_of(family)
    except Exception as error:
        pytest.skip(f"transformers has no default config for it: {error!r:.80}")
    refusal = None
    try:
        shape = describe_attention(config.to_dict())
    except ManyheadsError as error:
        refusal = str(error)
    if refusal:
        assert re.match(r"the config('s| lacks) [\w.]+", refusal)
        return
    try:
        truth = allocated(config)
    except Exception as error:
        pytest.skip(f"its default config does not run on the meta device: {error!r:.80}")
    assert predicted(shape) == truth


@pytest.mark.parametrize("family", listed({"encoder"}, ENCODERS))
def test_an_encoder_has_its_real_weights_and_no_cache(family):
    config = config_of(family)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    blocks = [part for name, part in model.named_modules() if re.search(r"\.(attention|(self_)?attn)$", name)]
    weights = matrix_weights(torch.nn.ModuleList(blocks))
    layers = describe_attention(config.to_dict()).layers
    assert sum(layer.parameters for layer in layers if not layer.reuses_weights) == weights
    assert not any(layer.cached_values for layer in layers)


@pytest.mark.parametrize("family", listed({"decoder", "latent", "bart", "t5"}, USUAL))
def test_a_missing_field_is_read_as_transformers_reads_it_or_refused(family):
    config = config_of(family)
    whole = config.get_text_config(decoder=True) if hasattr(config, "text_config") else config
    fields = {name: value for name, value in whole.to_dict().items() if name != "layer_types"}
    if "layer_types" in FAMILIES[whole.model_type].needs:
        fields["layer_types"] = whole.layer_types
    # With other heads than the default's, a family's own number differs from one that is derived.
    doubled = {**fields, "num_attention_heads": 2 * whole.num_attention_heads}
    names = [name for name in fields if re.search("head|kv|window|layers|types|lora|multi_q|chunk", name)]
    compared = 0
    for complete in (fields, doubled):
        for missing in (None, *names):
            partial = {name: value for name, value in complete.items() if name != missing}
            try:
                ours = describe_attention(partial)
            except ManyheadsError:
                continue
            try:
                filled = type(whole).from_dict(copy.deepcopy(partial))
            except Exception:
                continue  # transformers refuses it, so there is nothing to agree with.
            assert ours.layers == describe_attention(filled.to_dict()).layers, missing
            compared += 1
    assert compared


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bamba", {"num_hidden_layers": 3, "attn_layer_indices": [1]}),
        ("falcon_h1", SHORT),
        ("granitemoehybrid", {}),
        ("jamba", {"num_hidden_layers": 3, "attn_layer_period": 2, "attn_layer_offset": 1}),
        ("kimi_linear", {}),
        ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1]}),
        ("mamba", SHORT),
        ("mamba2", SHORT),
        ("nemotron_h", {}),
        ("olmo_hybrid", {"num_hidden_layers": 4}),
        ("qwen3_next", {"num_hidden_layers": 4}),
    ],
)
def test_a_hybrids_fixed_state_is_what_transformers_allocates(family, changes):
    config = config_of(family, **changes)
    state = describe_attention(config.to_dict()).state
    assert [(state.per_layer.recurrent, state.per_layer.convolution)] * state.layers == allocated_state(
        config
    )
