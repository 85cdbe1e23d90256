"""The layer against torch's and transformers' own."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from manyheads.errors import ManyheadsError
from manyheads.nn import MultiHeadAttention

both_paths = pytest.mark.parametrize("return_heads", [False, True])


def torch_layer(**options):
    module = nn.MultiheadAttention(24, 4, batch_first=True, dtype=torch.float64, **options)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def gradients(output, tensors):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad((output * weights).sum(), list(tensors))


@both_paths
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("causal", [True, False])
def test_self_attention_equals_torch(causal, bias, return_heads):
    theirs = torch_layer(bias=bias)
    ours = MultiHeadAttention.from_torch(theirs, causal=causal)
    x = torch.randn(2, 6, 24, dtype=torch.float64, requires_grad=True)
    real = torch.arange(6) < torch.tensor([[6], [4]])
    future = torch.ones(6, 6, dtype=torch.bool).triu(1) if causal else None

    expected, patterns = theirs(x, x, x, ~real, attn_mask=future, average_attn_weights=False)
    result = ours(x, key_mask=real, return_heads=return_heads)
    output = result.output if return_heads else result
    assert_close(output, expected)
    if return_heads:
        assert_close(result.patterns, patterns)

    found = dict(
        zip(dict(ours.named_parameters(), x=x), gradients(output, [*ours.parameters(), x]), strict=True)
    )
    wanted = dict(
        zip(dict(theirs.named_parameters(), x=x), gradients(expected, [*theirs.parameters(), x]), strict=True)
    )
    assert_close(found["x"], wanted["x"])
    for kind in ("weight", "bias")[: 1 + bias]:
        assert_close(
            torch.cat([found[f"{letter}_proj.{kind}"] for letter in "qkv"]), wanted[f"in_proj_{kind}"]
        )
        assert_close(found[f"o_proj.{kind}"], wanted[f"out_proj.{kind}"])


@both_paths
@pytest.mark.parametrize(("kdim", "vdim"), [(24, 24), (10, 10), (10, 14)])
def test_cross_attention_with_a_score_bias_equals_torch(kdim, vdim, return_heads):
    theirs = torch_layer(kdim=kdim, vdim=vdim)
    shapes = (2, 3, 24), (2, 7, kdim), (2, 7, vdim), (2, 4, 3, 7)
    *inputs, bias = tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes
    ]
    expected, _ = theirs(*inputs, attn_mask=bias.flatten(0, 1))
    result = MultiHeadAttention.from_torch(theirs)(*inputs, score_bias=bias, return_heads=return_heads)
    output = result.output if return_heads else result
    assert_close(output, expected)
    assert_close(gradients(output, tensors), gradients(expected, tensors))


def test_import_copies_the_weights_and_keeps_the_settings():
    theirs = torch_layer(dropout=0.25).eval()
    theirs.out_proj.requires_grad_(False)
    before = theirs.in_proj_weight.clone()
    ours = MultiHeadAttention.from_torch(theirs)
    ours.q_proj.weight.data.zero_()
    assert_close(theirs.in_proj_weight, before)
    assert (ours.dropout, ours.training) == (0.25, False)
    assert (ours.k_proj.weight.requires_grad, ours.o_proj.weight.requires_grad) == (True, False)


@pytest.mark.parametrize("option", ["add_bias_kv", "add_zero_attn"])
def test_import_refuses_what_it_cannot_reproduce(option):
    with pytest.raises(ManyheadsError, match=option):
        MultiHeadAttention.from_torch(torch_layer(**{option: True}))


@both_paths
@pytest.mark.parametrize(
    ("kv_heads", "d_head", "bias"), [(8, 4, False), (2, 4, False), (2, 10, True), (1, 4, False)]
)
def test_grouped_attention_with_rope_equals_llama(kv_heads, d_head, bias, return_heads):
    config = LlamaConfig(
        hidden_size=32,
        num_attention_heads=8,
        num_key_value_heads=kv_heads,
        head_dim=d_head,
        attention_bias=bias,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        attn_implementation="eager",
    )
    theirs = LlamaAttention(config, 0)
    ours = MultiHeadAttention(32, 8, kv_heads, d_head=d_head, bias=bias, causal=True, rope_base=500.0)
    ours.load_state_dict(theirs.state_dict())
    x = (3 * torch.randn(2, 9, 32)).requires_grad_()
    positions = torch.stack([torch.arange(9), 40 + 3 * torch.arange(9)])

    future = torch.full((1, 1, 9, 9), -torch.inf).triu(1)
    expected, patterns = theirs(x, LlamaRotaryEmbedding(config)(x, positions), future)
    result = ours(x, positions=positions, return_heads=return_heads)
    output = result.output if return_heads else result
    assert_close(output, expected)
    assert_close(ours(x)[0], expected[0])
    if return_heads:
        assert_close(result.patterns, patterns)
    found, wanted = gradients(output, [x, *ours.parameters()]), gradients(expected, [x, *theirs.parameters()])
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)
