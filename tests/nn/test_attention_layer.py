"""Gates, per-head views, dropout, precision, compiling and refusals."""

import pytest
import torch
from torch.testing import assert_close

from manyheads.errors import ManyheadsError
from manyheads.nn import KVCache, MultiHeadAttention


def test_head_outputs_sum_to_the_output():
    layer = MultiHeadAttention(16, 4, 2, d_head=6, bias=True)
    result = layer(torch.randn(2, 5, 16), return_heads=True)
    assert (result.z.shape, result.head_outputs.shape) == ((2, 5, 4, 6), (2, 5, 4, 16))
    assert_close(result.head_outputs.sum(2) + layer.o_proj.bias, result.output)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_gates_scale_each_heads_output_and_have_its_sum_as_their_gradient(shape):
    layer, x, gates = (
        MultiHeadAttention(16, 4, 2),
        torch.randn(2, 5, 16),
        torch.rand(shape, requires_grad=True),
    )
    heads = layer(x, return_heads=True).head_outputs
    gated = layer(x, gates=gates)
    assert_close(gated, (heads * gates[..., None, :, None]).sum(2))
    assert_close(layer(x, gates=gates, return_heads=True).head_outputs.sum(2), gated)
    gated.sum().backward()
    assert_close(gates.grad, heads.sum((1, 3)).sum_to_size(shape))


def test_fourteen_heads_read_two_kv_heads_in_blocks_of_seven():
    layer = MultiHeadAttention(28, 14, 2)
    assert [tuple(w.shape) for w in (layer.W_Q, layer.W_K, layer.W_V, layer.W_O)] == [
        (14, 28, 2),
        (2, 28, 2),
        (2, 28, 2),
        (14, 2, 28),
    ]
    with torch.no_grad():
        layer.W_V[1] = 0
    z = layer(torch.randn(1, 3, 28), return_heads=True).z
    assert z.abs().sum((0, 1, 3)).bool().tolist() == [True] * 7 + [False] * 7


@pytest.mark.parametrize("return_heads", [False, True])
def test_dropout_acts_in_training_only_and_keeps_the_mean(return_heads):
    layer, x = MultiHeadAttention(8, 4, 2, dropout=0.5), torch.randn(1, 4, 8)
    result = layer(x.expand(4000, 4, 8), return_heads=return_heads)
    dropped = result.output if return_heads else result
    assert not torch.equal(dropped[0], dropped[1])
    assert torch.equal(layer.eval()(x), layer(x))
    assert_close(dropped.mean(0), layer(x)[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_far_positions_apart(dtype):
    layer, x = MultiHeadAttention(16, 4, 2, causal=True, rope_base=1e4), 2 * torch.randn(1, 6, 16)
    expected = layer(x, return_heads=True)
    found = layer.to(dtype)(x.to(dtype), positions=5000 + torch.arange(6), return_heads=True)
    assert found.output.dtype == dtype
    assert_close(found.patterns.float(), expected.patterns, atol=0.02, rtol=0)


def test_autocast_with_a_cache_and_a_mask():
    layer, x = MultiHeadAttention(16, 4, 2, causal=True, rope_base=1e4), torch.randn(1, 6, 16)
    cache, real = KVCache(), torch.arange(6)[None] > 0
    with torch.autocast("cpu", torch.bfloat16):
        layer(x[:, :4], cache=cache)
        found = layer(x[:, 4:], cache=cache, key_mask=real, gates=torch.ones(4))
    assert cache.keys.dtype == torch.bfloat16
    assert_close(found.float(), layer(x, key_mask=real)[:, 4:], atol=0.02, rtol=0)


def test_compiled_as_one_graph_it_gives_the_same_outputs_and_gradients(unchecked_shapes):
    layer = MultiHeadAttention(16, 4, 2, causal=True, window=4, rope_base=1e4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 6, 16, requires_grad=True)
    options = {"key_mask": torch.arange(6) >= torch.tensor([[0], [2]]), "gates": torch.rand(4)}
    found, expected = compiled(x, **options), layer(x, **options)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), x))
    assert_close(compiled(x, return_heads=True), layer(x, return_heads=True))


@torch.no_grad()
def test_compiled_decoding_does_not_recompile_at_every_step(unchecked_shapes):
    torch.compiler.reset()
    graphs = []
    layer, x = MultiHeadAttention(16, 4, 2, causal=True, rope_base=1e4), torch.randn(1, 24, 16)
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    cache = KVCache(32)
    steps = [compiled(chunk, cache=cache) for chunk in x.split([4] + [1] * 20, 1)]
    assert_close(torch.cat(steps, 1), layer(x))
    assert len(graphs) <= 3


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((64, 5), {}, "use 4 or 8 heads, d_model 60 or 65"),
        ((64, 8, 3), {}, "use 2 or 4 KV heads"),
        ((64, 8, 0), {}, "kv_heads must be a whole number"),
        ((12, 4), {"rope_base": 1e4}, "set d_head to 2 or 4"),
        ((16, 4), {"rope_base": True}, "such as 10000"),
        ((16, 4), {"window": 0}, "window must be"),
        ((16, 4), {"d_source": 0}, "d_source must be"),
        ((16, 4), {"dropout": 10}, "from 0 to 1"),
    ],
)
def test_impossible_layers_are_refused_with_what_would_work(shape, options, message):
    with pytest.raises(ManyheadsError, match=message):
        MultiHeadAttention(*shape, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(3, 16)}, r"x must be \(batch, query, 16\)"),
        ({"x": torch.zeros(2, 3, 15)}, r"not \(2, 3, 15\)"),
        ({"source": torch.zeros(1, 4, 16)}, "source must be"),
        ({"source": torch.zeros(2, 4, 16)}, "without rope_base"),
        ({"mask": torch.ones(3, 3, dtype=torch.bool)}, "cached keys included"),
        ({"mask": torch.ones(8, 3, 5, dtype=torch.bool)}, r"\(2, 4, 3, 5\)"),
        ({"key_mask": torch.ones(2, 3, dtype=torch.bool)}, "cached tokens included"),
        ({"score_bias": torch.ones(3, 5, dtype=torch.bool)}, "pass a boolean tensor as mask"),
        ({"gates": torch.ones(2)}, "gates must be"),
        ({"positions": torch.arange(5)}, "positions must be"),
        ({"x": torch.zeros(1, 3, 16)}, "one KVCache for each layer and batch"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(arguments, message, unchecked_shapes):
    layer, cache = MultiHeadAttention(16, 4, 2, rope_base=1e4), KVCache()
    layer(torch.zeros(2, 2, 16), cache=cache)
    with pytest.raises(ManyheadsError, match=message):
        layer(**{"x": torch.zeros(2, 3, 16), **arguments}, cache=cache)
    assert len(cache) == 2
