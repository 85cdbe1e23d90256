"""Counts, shares and sizes as people type them."""

import re
from fractions import Fraction
from numbers import Integral, Real

from manyheads.errors import ManyheadsError

# A separator counts only between groups of three digits: "1,5" is a decimal comma, not 15.
_NUMBER = r"([1-9][0-9]{0,2}(?:[,_\s][0-9]{3}){1,9}|[0-9]{1,30})(\.[0-9]{1,30})?"
_AMOUNT = re.compile(rf"{_NUMBER}(?:e\+?([0-9]{{1,2}}))?\s*([a-z]*)")
_SHARE = re.compile(r"((?:[0-9]{1,30}[.,]?[0-9]{0,30}|\.[0-9]{1,30})(?:e-[0-9]{1,3})?)\s*(%?)")

_COUNT_UNITS = {"": 1, "k": 1024, "m": 1024**2}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_count(value: str | int, name: str) -> int:
    """A positive whole number. `32k` is 32,768 and `1M` is 1,048,576, as in context lengths."""
    count = _amount(value, _COUNT_UNITS)
    if count is None or count < 1 or count.denominator != 1:
        raise ManyheadsError(f"{name} takes a whole number above 0, such as 4096 or 32k, not {value!r}")
    return int(count)


def parse_share(value: str | float, name: str) -> float:
    """A share strictly between 0 and 1, from `25%` or `0.25`."""
    match = _SHARE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    share: float | None = None
    if isinstance(value, Real) and 0 < value < 1:
        share = float(value)
    elif match:
        share = float(Fraction(match[1].replace(",", ".")) / (100 if match[2] else 1))
    if share is None or not 0 < share < 1:
        raise ManyheadsError(f"{name} takes a share above 0 and below 1, such as 25% or 0.25, not {value!r}")
    return share


def parse_bytes(value: str | int, name: str) -> int:
    """A positive size. `GB` is 1000³ bytes; `GiB` and a bare `G` are 1024³."""
    size = _amount(value, _BYTE_UNITS)
    if size is None or size < 1:
        raise ManyheadsError(f"{name} takes a size such as 24GiB, 24GB or 512MiB, not {value!r}")
    return int(size)


def format_bytes(count: int) -> str:
    """A size in binary units, to two decimals at most: `512 B`, `1.5 KiB`, `24 GiB`."""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = 0
    while power < len(units) - 1 and round(abs(count) / 1024**power, 2) >= 1024:
        power += 1
    return f"{count / 1024**power:,.2f}".rstrip("0").rstrip(".") + f" {units[power]}"


def _amount(value: object, units: dict[str, int]) -> Fraction | None:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return Fraction(int(value))
    match = _AMOUNT.fullmatch(str(value).strip().lower()) if isinstance(value, str | float) else None
    if match is None or match[4] not in units:
        return None
    whole, decimals, exponent, unit = match.groups("")
    if len(decimals) == len(".000") and not unit and not exponent:
        return None  # "4.000" is four thousand in much of Europe.
    return Fraction(re.sub(r"\D", "", whole) + decimals) * 10 ** int(exponent or 0) * units[unit]
