"""Masks and shapes, against attention written out one head and one query at a time."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from manyheads.errors import ManyheadsError
from manyheads.nn import KVCache, MultiHeadAttention

both_paths = pytest.mark.parametrize("return_heads", [False, True])


def by_the_definition(layer, x, source, mask, key_mask):
    batch, queries, keys = len(x), x.shape[1], source.shape[1]
    output, patterns = torch.zeros_like(x), x.new_zeros(batch, layer.n_heads, queries, keys)
    for row, head, query in itertools.product(range(batch), range(layer.n_heads), range(queries)):
        kv_head, position = head // (layer.n_heads // layer.n_kv_heads), query + keys - queries
        seen = [
            key
            for key in range(keys)
            if mask[row, head, query, key]
            and key_mask[row, key]
            and not (layer.causal and key > position)
            and (layer.window is None or abs(key - position) < layer.window)
        ]
        scores = source[row, seen] @ layer.W_K[kv_head] @ (x[row, query] @ layer.W_Q[head])
        patterns[row, head, query, seen] = weights = (scores / layer.d_head**0.5).softmax(0)
        output[row, query] += weights @ source[row, seen] @ layer.W_V[kv_head] @ layer.W_O[head]
    return output, patterns


@settings(max_examples=100)
@given(
    batch=st.integers(1, 2),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    d_head=st.integers(1, 5),
    queries=st.integers(1, 6),
    source_length=st.none() | st.integers(1, 6),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 7),
    mask_axes=st.sampled_from([None, "qk", "1k", "bqk", "b1k", "bhqk", "1hqk", "bh1k", "b1qk"]),
    padded=st.booleans(),
)
@torch.no_grad()
def test_any_shape_and_mask(
    batch, kv_heads, group, d_head, queries, source_length, causal, window, mask_axes, padded
):
    torch.manual_seed(0)
    heads, keys = kv_heads * group, source_length or queries
    layer = MultiHeadAttention(7, heads, kv_heads, d_head=d_head, causal=causal, window=window).double()
    x, source = torch.randn(batch, queries, 7).double(), torch.randn(batch, keys, 7).double()
    sizes = {"b": batch, "h": heads, "q": queries, "k": keys, "1": 1}
    mask = torch.rand([sizes[axis] for axis in mask_axes or "qk"]) < (0.6 if mask_axes else 2)
    key_mask = torch.rand(batch, keys) < (0.7 if padded else 2)
    full_mask = (mask[:, None] if mask.ndim == 3 else mask).expand(batch, heads, queries, keys)
    output, patterns = by_the_definition(layer, x, source if source_length else x, full_mask, key_mask)

    inputs = (x, source) if source_length else (x,)
    masks = {"mask": mask if mask_axes else None, "key_mask": key_mask if padded else None}
    detailed = layer(*inputs, **masks, return_heads=True)
    assert_close(layer(*inputs, **masks), output)
    assert_close(detailed.output, output)
    assert_close(detailed.patterns, patterns)
    assert not detailed.patterns[patterns == 0].any()


@pytest.mark.parametrize("window", [None, 9])
def test_long_masked_inputs_take_another_path_to_the_same_result(window):
    torch.manual_seed(0)
    layer = MultiHeadAttention(16, 4, 2, causal=True, window=window)
    x, mask = torch.randn(2, 80, 16), torch.rand(2, 4, 80, 80) < 0.5
    assert_close(layer(x, mask=mask), layer(x, mask=mask, return_heads=True).output)


@both_paths
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("given_as", ["mask", "key_mask", "score_bias"])
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(given_as, kv_heads, return_heads):
    layer = MultiHeadAttention(16, 4, kv_heads, bias=True)
    x = torch.randn(2, 3, 16, requires_grad=True)
    real = torch.tensor([[True] * 3, [False] * 3])
    masks = {"mask": real[:, None], "key_mask": real, "score_bias": real[:, None].float().log()}
    result = layer(x, **{given_as: masks[given_as]}, return_heads=return_heads)
    output = result.output if return_heads else result
    assert torch.equal(output[1], layer.o_proj.bias.expand(3, 16))
    if return_heads:
        assert not result.patterns[1].any() and not result.z[1].any()
    output.sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))
    assert x.grad[0].any() and not x.grad[1].any()


def test_two_new_queries_over_five_keys_get_the_last_two_causal_rows():
    layer, x, cache = MultiHeadAttention(16, 4, 2, causal=True), torch.randn(1, 5, 16), KVCache()
    layer(x[:, :3], cache=cache)
    detailed = layer(x[:, 3:], cache=cache, return_heads=True)
    assert (detailed.patterns[0] > 0).int().tolist() == [[[1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]] * 4
    cache.truncate(3)
    assert_close(layer(x[:, 3:], cache=cache), detailed.output)


@pytest.mark.parametrize("name", ["mask", "key_mask"])
def test_true_means_may_attend_and_floats_are_refused(name, unchecked_shapes):
    layer, x = MultiHeadAttention(16, 4), torch.randn(1, 3, 16)
    keep = torch.tensor([[False, True, False]])
    assert (layer(x, **{name: keep}, return_heads=True).patterns == keep).all()
    with pytest.raises(ManyheadsError, match=r"ambiguous.*True where attention is allowed"):
        layer(x, **{name: keep.float()})


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizers_padding_mask_makes_padding_invisible(side):
    layer, x = MultiHeadAttention(16, 4, 2, causal=True, rope_base=100.0), torch.randn(1, 7, 16)
    real = slice(2, 7) if side == "left" else slice(0, 5)
    attention_mask = torch.zeros(1, 7, dtype=torch.long)
    attention_mask[:, real] = 1
    assert_close(layer(x, key_mask=attention_mask)[:, real], layer(x[:, real]))
