"""Fields that calc did not read, and whose names suggest that they change the count."""

import re
from collections.abc import Iterator, Mapping

from manyheads.calculator.configs.fields import Fields
from manyheads.calculator.configs.record import RECORD

# Any field like these may change what attention holds or caches...
_SUSPECT = re.compile(
    r"kv|head|window|slid|chunk|local|attn|attention|layer|block|lora|rank|latent|query|group|gate|gating|"
    r"index|mamba|ssm|conv|linear|hybrid|recurr|loop|share|cross|encoder|decoder|causal|(^|_)(mla|cla|swa)(_|$)"
)
# ...except these.
_HARMLESS = re.compile(
    r"(hidden_size|num_attention_heads|num_hidden_layers|num_key_value_heads|head_dim|max_window_layers)$|"
    r"output_(?!gate)|_?attn_impl|.*(drop|bias|norm|_eps|expert|moe|mlp|token_id|token_index|scal|multiplier)"
)
# In a family that calc has been checked against, these are known to leave the count as it is.
_CHECKED = re.compile(
    # The fixed state, positions, MLPs, initialisation and generation.
    r"mamba|^linear_|ssm|conv|time_step|rope|rotary|^relative_attention_|soft_?cap|softmax|temperature|_factor$|"
    r"ffn|_ff_|dense|intermediate|router|routing|sparse_step|^num_sparse_|_act(ivation)?(_fn|_function)?$|"
    r"init|vocab|lm_head|embeddings$|hidden_size|ignore_index|_ids$|ngram|stride|codevector|feat_extract|"
    # Second ways of saying what another field says.
    r"interleave|every_n_layers$|window_pattern$|"
    r"^(n_group|topk_group|is_encoder_decoder|is_decoder|qk_head_dim|parallel_attn|chunk_size(_feed_forward)?|"
    r"full_attention_interval|full_attn_idxs|multi_query|num_gqa_groups|share_input_output_layers|"
    r"block_multiple_of|laurel_rank|kda_layers)$"
)


def suspect_fields(fields: Fields) -> list[str]:
    return [
        str(name)
        for name, value in fields.values.items()
        if value and _SUSPECT.search(str(name)) and not _HARMLESS.match(str(name))
    ]


def unread_fields(fields: Fields) -> Iterator[str]:
    """The suspect fields that nothing has asked for, here and in the sections that were opened."""
    for name in suspect_fields(fields):
        repeats_window = name == "sliding_window_size" and fields.values[name] == fields.values.get(
            "sliding_window"
        )
        if fields.prefix + name not in fields.read and not _CHECKED.search(name) and not repeats_window:
            yield fields.prefix + name
    for name, value in fields.values.items():
        opened = any(read.startswith(f"{fields.prefix}{name}.") for read in fields.read)
        if isinstance(value, Mapping) and opened and name != RECORD:
            yield from unread_fields(fields.section(name))
