import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from manyheads.errors import ManyheadsError
from manyheads.nn import KVCache, MultiHeadAttention


def decoder(kv_heads=2, **options):
    return MultiHeadAttention(16, 4, kv_heads, causal=True, rope_base=100.0, **options).requires_grad_(False)


@given(
    chunks=st.lists(st.sampled_from([1, 1, 2, 5, 70]), min_size=1, max_size=5),
    kv_heads=st.sampled_from([1, 2, 4]),
    window=st.none() | st.integers(1, 8),
    capacity=st.integers(1, 40),
    padding=st.integers(0, 3),
    return_heads=st.booleans(),
)
def test_any_chunking_equals_the_full_pass(chunks, kv_heads, window, capacity, padding, return_heads):
    layer, x, cache = decoder(kv_heads, window=window), torch.randn(2, sum(chunks), 16), KVCache(capacity)
    real = torch.arange(sum(chunks)) >= torch.tensor([[0], [padding]])
    outputs = []
    for chunk in x.split(chunks, 1):
        key_mask = real[:, : len(cache) + chunk.shape[1]] if padding else None
        result = layer(chunk, cache=cache, key_mask=key_mask, return_heads=return_heads)
        outputs.append(result.output if return_heads else result)
    assert_close(torch.cat(outputs, 1), layer(x, key_mask=real))


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_it_holds_each_kv_head_once(kv_heads):
    cache = KVCache(10)
    decoder(kv_heads)(torch.randn(3, 7, 16), cache=cache)
    assert cache.keys.shape == cache.values.shape == (3, kv_heads, 7, 4)
    assert cache.nbytes == 2 * 3 * kv_heads * 10 * 4 * 4 == 2 * cache.keys.untyped_storage().nbytes()


def test_it_moves_only_when_it_doubles():
    layer, cache, moves, address = decoder(), KVCache(8), [], None
    for step in range(1, 101):
        layer(torch.randn(1, 1, 16), cache=cache)
        if cache.keys.data_ptr() != address:
            moves.append(step)
        address = cache.keys.data_ptr()
    assert (moves, cache.capacity) == ([1, 9, 17, 33, 65], 128)


def test_decoding_reads_the_cache_in_place_with_each_group_as_one_heads_queries(monkeypatch):
    layer, cache, calls = decoder(), KVCache(), []
    layer(torch.randn(1, 5, 16), cache=cache)
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, v, *rest, **options):
        calls.append((tuple(q.shape), k.data_ptr(), v.data_ptr()))
        return sdpa(q, k, v, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    layer(torch.randn(1, 1, 16), cache=cache)
    assert calls == [((1, 2, 2, 4), cache.keys.data_ptr(), cache.values.data_ptr())]


def test_cross_attention_projects_its_source_once():
    layer, cache, projections = MultiHeadAttention(16, 4, 2, d_source=10), KVCache(), []
    x, source = torch.randn(2, 3, 16), torch.randn(2, 7, 10)
    expected = layer(x, source)
    layer.k_proj.register_forward_hook(lambda *_: projections.append(1))
    assert_close(torch.cat([layer(step, source, cache=cache) for step in x.split(1, 1)], 1), expected)
    assert (len(projections), len(cache)) == (1, 7)
    with pytest.raises(ManyheadsError, match="new KVCache for each source"):
        layer(x, source[:, :5], cache=cache)


def test_rows_can_be_reordered_and_tokens_taken_back():
    layer, cache, x, rows = decoder(), KVCache(), torch.randn(2, 6, 16), torch.tensor([1, 1, 0])
    layer(x, cache=cache)
    cache.select(rows)
    cache.truncate(4)
    assert_close(layer(x[rows, 4:], cache=cache), layer(x[rows])[:, 4:])


def test_an_emptied_cache_takes_another_batch():
    layer, cache, x = decoder(), KVCache(), torch.randn(3, 4, 16)
    layer(x[:1], cache=cache)
    cache.truncate(0)
    assert_close(layer(x, cache=cache), layer(x))


def test_impossible_sizes_are_refused():
    with pytest.raises(ManyheadsError, match="1 or more"):
        KVCache(0)
    with pytest.raises(ManyheadsError, match="0 to 0 tokens"):
        KVCache().truncate(1)
