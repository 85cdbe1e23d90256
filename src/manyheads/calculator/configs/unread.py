"""Refuse a config with a field that calc did not read, and whose name suggests that it changes the count."""

import re
from collections.abc import Mapping

from manyheads.calculator.configs.fields import Fields

# Any field like these may change what attention holds or caches...
_SUSPECT = re.compile(
    r"kv|head|window|slid|chunk|local|attn|attention|layer|block|lora|rank|latent|query|group|gate|gating|"
    r"index|mamba|ssm|conv|linear|hybrid|recur|loop|cycle|repeat|share|cross|encoder|decoder|causal|"
    r"(^|_)(mla|cla|swa|steps|passes|iters|iterations|depth)(_|$)"
)
# ...except these.
_HARMLESS = re.compile(
    r"(hidden_size|num_attention_heads|num_hidden_layers|num_key_value_heads|head_dim|max_window_layers)$|"
    r"output_(?!gate)|_?attn_impl|.*(drop|bias|norm|_eps|expert|moe|mlp|token_id|token_index|scal|multiplier|"
    r"flash|ngram|beam)"
)
# In a family that calc has been checked against, these are known to leave the count as it is.
_CHECKED = re.compile(
    # The fixed state, positions, MLPs, initialisation and generation.
    r"mamba|^linear_|ssm|conv|time_step|rope|rotary|^relative_attention_|soft_?cap|softmax|temperature|_factor$|"
    r"ffn|_ff_|dense|intermediate|router|routing|sparse_step|^num_sparse_|_act(ivation)?(_fn|_function)?$|"
    r"init|vocab|lm_head|embeddings$|hidden_size|ignore_index|_ids$|stride|codevector|feat_extract|"
    r"nextn|mtp|deepstack|per_layer_input|dual_chunk|upcast|^pooler_|clip_qkv|grouped_topk|pre_allocate|"
    # Second ways of saying what another field says.
    r"interleave|every_n_layers$|window_pattern$|"
    r"^(n_group|topk_group|is_encoder_decoder|is_decoder|qk_head_dim|parallel_attn|chunk_size(_feed_forward)?|"
    r"full_attention_interval|full_attn_idxs|full_attn_mod|multi_query|num_gqa_groups|share_input_output_layers|"
    r"block_multiple_of|laurel_rank|kda_layers)$"
)


def suspect_fields(fields: Fields) -> list[str]:
    return [
        str(name)
        for name, value in fields.values.items()
        if value and _SUSPECT.search(str(name)) and not _HARMLESS.match(str(name))
    ]


def refuse_unread(fields: Fields, understood: tuple[str, ...] = ()) -> None:
    """Look at these fields, and at those of the sections that were opened."""
    for name in suspect_fields(fields):
        repeats_window = name == "sliding_window_size" and fields.values[name] == fields.get("sliding_window")
        if not (
            fields.prefix + name in fields.read
            or name in understood
            or _CHECKED.search(name)
            or repeats_window
        ):
            raise fields.unreadable(name, "which may change the count in a way that calc does not know")
    for name, value in fields.values.items():
        if isinstance(value, Mapping) and any(
            read.startswith(f"{fields.prefix}{name}.") for read in fields.read
        ):
            refuse_unread(fields.section(name), understood)
