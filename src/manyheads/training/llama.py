"""A small transformer as the stock Llama that computes the same function, and tokenizers to go with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from manyheads.compute.isolation import BUILDING, quietly
from manyheads.runtimes.transformers.tokenizer_files import save_tokenizer
from manyheads.training.transformer import NORM_EPSILON, Architecture, Block, SmallTransformer

BOS = 0
FIRST_ORDINARY = 2  # the id after `<s>` and `<unk>`
_BOS_TOKEN = "<s>"
_UNKNOWN_TOKEN = "<unk>"
# A Llama always has RoPE, but positions divided by this much turn nothing.
_NO_ROTATION = {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 1e12}


def empty_llama(shape: Architecture) -> Any:
    """A Llama of this shape, all zeros. An attention-only model gets an MLP one unit wide, which stays zero."""
    rotation = {"rope_type": "default", "rope_theta": shape.rope_base} if shape.rope_base else _NO_ROTATION
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        max_position_embeddings=shape.context,
        num_hidden_layers=shape.layers,
        hidden_size=shape.d_model,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.d_mlp or 1,
        rope_parameters=dict(rotation),
        rms_norm_eps=NORM_EPSILON,
        tie_word_embeddings=False,
        bos_token_id=BOS,
        eos_token_id=None,
    )
    with BUILDING, torch.random.fork_rng(devices=[]):
        llama = LlamaForCausalLM(config).eval()
    for parameter in llama.parameters():
        torch.nn.init.zeros_(parameter)
    return llama


def copy_into_llama(model: SmallTransformer, llama: Any) -> None:
    body = llama.model
    pairs = [
        (model.embedding, body.embed_tokens),
        (model.norm, body.norm),
        (model.unembedding, llama.lm_head),
    ]
    for block, layer in zip(cast(Sequence[Block], model.blocks), body.layers, strict=True):
        pairs += [(block.norm, layer.input_layernorm), (block.attention, layer.self_attn)]
        mlp = block.mlp
        if mlp is not None:
            pairs += [
                (mlp.norm, layer.post_attention_layernorm),
                (mlp.gate, layer.mlp.gate_proj),
                (mlp.up, layer.mlp.up_proj),
                (mlp.down, layer.mlp.down_proj),
            ]
    for ours, theirs in pairs:
        theirs.load_state_dict(ours.state_dict())


def save_checkpoint(llama: Any, tokenizer: Any, folder: Path) -> None:
    with quietly():
        llama.save_pretrained(folder)
        save_tokenizer(tokenizer, {}, folder)


def character_tokenizer(characters: str) -> Any:
    """One token a character; any other character is `<unk>`."""
    tokenizer = Tokenizer(models.BPE(_vocabulary(characters), [], unk_token=_UNKNOWN_TOKEN))
    tokenizer.decoder = decoders.Fuse()
    return _with_bos(tokenizer)


def word_tokenizer(words: Sequence[str]) -> Any:
    """One token a word; any other word is `<unk>`."""
    tokenizer = Tokenizer(models.WordLevel(_vocabulary(words), unk_token=_UNKNOWN_TOKEN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _with_bos(tokenizer)


def byte_tokenizer() -> Any:
    """One token a UTF-8 byte, whose id is `FIRST_ORDINARY` plus its value."""
    vocabulary = _vocabulary([f"<0x{byte:02X}>" for byte in range(256)])
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token=_UNKNOWN_TOKEN, byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return _with_bos(tokenizer)


def _vocabulary(tokens: Sequence[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate([_BOS_TOKEN, _UNKNOWN_TOKEN, *tokens])}


def _with_bos(tokenizer: Tokenizer) -> Any:
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_BOS_TOKEN} $A", pair=f"{_BOS_TOKEN} $A $B", special_tokens=[(_BOS_TOKEN, BOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=_BOS_TOKEN,
        unk_token=_UNKNOWN_TOKEN,
        model_input_names=["input_ids", "attention_mask"],
    )
