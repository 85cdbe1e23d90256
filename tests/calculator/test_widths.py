import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.calculator.widths import divisors, head_width
from manyheads.errors import ManyheadsError


def test_an_explicit_width_wins():
    assert head_width(4096, 32, 8) == 128
    assert head_width(2880, 64, 8, 64) == head_width(100, 3, 1, 64) == 64


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ((768, 10, 10), "use 8 or 12 heads, d_model 760 or 770"),
        ((8, 12, 12), "use 8 heads, d_model 12,"),
        ((768, 12, 5), "use 4 or 6 KV heads"),
        ((768, 12, 24), "use 12 KV heads"),
        ((768, 0, 1), "heads must be"),
        ((768.0, 12, 1), "d_model must be"),
        ((768, 12, True), "kv_heads must be"),
        ((768, 12, 1, -4), "d_head must be"),
    ],
)
def test_an_impossible_shape_gets_the_nearest_that_work(shape, words):
    with pytest.raises(ManyheadsError, match=re.escape(words)):
        head_width(*shape)


@given(st.integers(1, 2000))
def test_divisors(number):
    assert divisors(number) == [candidate for candidate in range(1, number + 1) if number % candidate == 0]
