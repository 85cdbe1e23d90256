"""A GPT-2 whose heads are written by hand, so that their roles are known."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from support.tiny import BOS, EOS, PAD, VOCABULARY

D_HEAD, CONTEXT = 64, 160
TOKEN, POSITION, PREVIOUS, SPARE = (slice(D_HEAD * part, D_HEAD * (part + 1)) for part in range(4))
WIDTH = 4 * D_HEAD


def hand_built():
    """L0H0 looks one token back and notes what it saw, L0H1 matches tokens, L0H2 looks three back, L0H3 looks at
    position 0. L1H0 matches its token with L0H0's note and copies what it finds. The rest attend evenly and write
    nothing."""
    shape = {"n_embd": WIDTH, "n_head": 4, "n_layer": 2, "n_inner": 4, "n_positions": CONTEXT}
    ids = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    model = GPT2LMHeadModel(GPT2Config(**shape, **ids)).eval()
    generator = torch.Generator().manual_seed(0)
    codes = (torch.rand(VOCABULARY, D_HEAD, generator=generator).argsort() % 2 * 2 - 1).float()
    frequencies = torch.rand(D_HEAD // 2, generator=generator) * torch.pi
    angles = torch.arange(CONTEXT)[:, None] * frequencies
    places = torch.cat([angles.cos(), angles.sin()], 1)
    identity = torch.eye(D_HEAD)

    def ahead(steps):
        cos, sin = torch.diag((steps * frequencies).cos()), torch.diag((steps * frequencies).sin())
        return torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])

    def columns(part, head):
        return slice(part * WIDTH + head * D_HEAD, part * WIDTH + (head + 1) * D_HEAD)

    def wire(layer, head, query, key, key_map=identity, writes=None, strength=1.0):
        attention = model.transformer.h[layer].attn
        if query is not None:
            attention.c_attn.weight[query, columns(0, head)] = 6 * identity
        attention.c_attn.weight[key, columns(1, head)] = key_map
        if writes is not None:
            attention.c_attn.weight[TOKEN, columns(2, head)] = identity
            attention.c_proj.weight[columns(0, head), writes] = strength * identity

    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("ln_" in name and name.endswith("weight"))
        model.transformer.wte.weight[:, TOKEN] = codes
        model.transformer.wpe.weight[:, POSITION] = places
        # Every embedding sums to zero, so LayerNorm only rescales it.
        model.transformer.wpe.weight[:, SPARE] = -places.sum(1, keepdim=True) / D_HEAD
        wire(0, 0, POSITION, POSITION, ahead(1), writes=PREVIOUS, strength=0.6)
        wire(0, 1, TOKEN, TOKEN)
        wire(0, 2, POSITION, POSITION, ahead(3))
        wire(0, 3, None, POSITION)
        model.transformer.h[0].attn.c_attn.bias[columns(0, 3)] = 10 * places[0]
        wire(1, 0, TOKEN, PREVIOUS, writes=TOKEN)
    return model
