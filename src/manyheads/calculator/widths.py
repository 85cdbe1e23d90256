"""Which widths, head counts and KV-head counts make an attention layer."""

from math import isqrt

from manyheads.errors import ManyheadsError

# Far beyond any model, and small enough that listing divisors is instant.
MAX_WIDTH = 10**9


def head_width(d_model: int, heads: int, kv_heads: int, d_head: int | None = None) -> int:
    """Check a layer's shape and return `d_head`, which is `d_model / heads` unless given."""
    given = {"d_model": d_model, "heads": heads, "kv_heads": kv_heads}
    for name, value in (given if d_head is None else {**given, "d_head": d_head}).items():
        if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_WIDTH:
            raise ManyheadsError(f"{name} must be a whole number from 1 to {MAX_WIDTH:,}, not {value!r}")
    if d_head is None and d_model % heads:
        below = d_model - d_model % heads
        widths = _either([width for width in (below, below + heads) if width])
        raise ManyheadsError(
            f"{heads} heads do not divide d_model {d_model}; use {nearest_divisors(d_model, heads)} heads, "
            f"d_model {widths}, or give d_head"
        )
    if heads % kv_heads:
        nearest = nearest_divisors(heads, kv_heads)
        raise ManyheadsError(f"{kv_heads} KV heads do not divide {heads} heads; use {nearest} KV heads")
    return d_model // heads if d_head is None else d_head


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def nearest_divisors(number: int, wanted: int) -> str:
    """The divisors of `number` on either side of `wanted`, in words: '4 or 8'."""
    choices = divisors(number)
    below = [choice for choice in choices if choice < wanted]
    above = [choice for choice in choices if choice > wanted]
    return _either(below[-1:] + above[:1])


def _either(values: list[int]) -> str:
    return " or ".join(map(str, values))
