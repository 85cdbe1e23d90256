import platform
import shutil
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.nn import KVCache, MultiHeadAttention, kernels, streaming
from manyheads.nn.streaming import attend_streaming, can_stream

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("cc"),
    reason="the loops are compiled only on x86-64 Linux with a C compiler",
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    batch=st.integers(1, 3),
    kv_heads=st.integers(1, 3),
    queries=st.integers(1, 8),
    keys=st.integers(512, 1600),
    d_head=st.integers(2, 70),
    first=st.integers(0, 5),
)
def test_any_shape_in_a_larger_cache_gives_the_formula(batch, kv_heads, queries, keys, d_head, first):
    buffer = torch.full((2, batch, kv_heads, first + keys + 7, d_head), torch.nan)
    k, v = buffer[:, :, :, first : first + keys].normal_()
    q = 3 * torch.randn(batch, kv_heads, queries, d_head)
    assert can_stream(q, k, v)

    expected = (q.double() @ k.double().mT / d_head**0.5).softmax(-1) @ v.double()

    torch.testing.assert_close(attend_streaming(q, k, v, None), expected.float(), atol=1e-4, rtol=1e-4)


def decoded(layer, x, **options):
    """The last token's output through a cache, and from the written-out pass over the whole text."""
    cache = KVCache()
    with torch.no_grad():
        layer(x[:, :-1], cache=cache)
        return layer(x[:, -1:], cache=cache, **options), layer(x, return_heads=True, **options).output[:, -1:]


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@pytest.mark.parametrize("window", [None, 550])
def test_the_layer_decodes_through_the_loops_with_masks_and_biases(monkeypatch, kv_heads, window):
    calls = []
    monkeypatch.setattr(
        kernels, "attend_streaming", lambda *given: calls.append(1) or attend_streaming(*given)
    )
    layer = MultiHeadAttention(32, 4, kv_heads, causal=True, window=window, rope_base=1e4)
    key_mask = torch.rand(3, 600) < 0.7
    key_mask[2] = False

    stepped, whole = decoded(
        layer, torch.randn(3, 600, 32), key_mask=key_mask, score_bias=torch.randn(3, 4, 1, 600)
    )

    assert calls == [1]
    torch.testing.assert_close(stepped, whole)


def test_the_layer_decodes_without_the_loops(monkeypatch):
    monkeypatch.setattr(streaming, "compiled_loops", lambda: None)
    layer = MultiHeadAttention(32, 4, 2, causal=True)
    torch.testing.assert_close(*decoded(layer, torch.randn(1, 600, 32)))


def test_what_the_loops_cannot_read_is_left_to_torch():
    q, k = torch.randn(1, 2, 2, 8), torch.randn(1, 2, 600, 8)
    assert can_stream(q, k, k)
    assert not can_stream(q.double(), k.double(), k.double())
    assert not can_stream(q, k.mT.contiguous().mT, k)
    assert not can_stream(q, k[:, :1], k[:, :1])
    assert not can_stream(q.clone().requires_grad_(), k, k)
    assert not torch.vmap(lambda each: torch.tensor(can_stream(each, k, k)))(q[None]).any()


def test_a_bias_on_a_frozen_layer_still_gets_its_gradient():
    layer = MultiHeadAttention(32, 4, 2).requires_grad_(False)
    x, source = torch.randn(1, 1, 32), torch.randn(1, 600, 32)
    bias = torch.zeros(1, 600, requires_grad=True)
    fused = layer(x, source, score_bias=bias)
    explicit = layer(x, source, score_bias=bias, return_heads=True).output
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), bias) for each in (fused, explicit)))
