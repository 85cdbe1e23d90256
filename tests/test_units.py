from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.units import format_bytes, parse_bytes, parse_count, parse_share


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        ("32k", 32768),
        (" 32 K ", 32768),
        ("1.5k", 1536),
        ("1M", 2**20),
        ("4 096", 4096),
        ("1e6", 10**6),
        (7, 7),
    ],
)
def test_counts(typed, count):
    assert parse_count(typed, "--tokens") == count


@pytest.mark.parametrize(
    "typed", ["", "0", "-4", "1.5", "1,5", "4.000", "32kb", "inf", "9" * 5000, 0, True, None]
)
def test_what_is_no_count_is_refused_by_its_flag(typed):
    with pytest.raises(ManyheadsError, match="--tokens takes a whole number"):
        parse_count(typed, "--tokens")


@given(st.integers(1, 10**24))
def test_counts_and_sizes_are_exact(number):
    assert parse_count(f"{number}", "n") == parse_count(f"{number:,}", "n") == number
    assert parse_count(f"{number}k", "n") == parse_bytes(f"{number}KiB", "n") == number * 1024
    assert parse_bytes(f"{number} gb", "n") == number * 10**9


@given(st.integers(1, 999))
def test_a_percentage_equals_its_decimal(thousandths):
    share = thousandths / 1000
    spellings = [share, str(share), f"{thousandths / 10}%", f"{thousandths / 10} %".replace(".", ",")]
    assert {parse_share(typed, "--remove") for typed in spellings} == {share}


@pytest.mark.parametrize("typed", ["25", "0", "100%", "-5%", "nan", "%", 1, 0.0, float("nan"), True, None])
def test_what_is_no_share_is_refused_by_its_flag(typed):
    with pytest.raises(ManyheadsError, match="--remove takes a share"):
        parse_share(typed, "--remove")


@pytest.mark.parametrize(
    ("count", "shown"),
    [(0, "0 B"), (1000, "1,000 B"), (1536, "1.5 KiB"), (2**20 - 1, "1 MiB"), (20 * 2**30, "20 GiB")],
)
def test_sizes_are_shown_in_binary_units(count, shown):
    assert format_bytes(count) == shown


@given(st.integers(1, 2**59))
def test_a_shown_size_reads_back(count):
    assert parse_bytes(format_bytes(count), "--memory") == pytest.approx(count, rel=0.006)


@given(st.text("0123456789.,_ -+%ekKmMgiB²", max_size=8) | st.text())
def test_any_text_gives_a_value_in_range_or_a_refusal(typed):
    with suppress(ManyheadsError):
        assert parse_count(typed, "n") >= 1
    with suppress(ManyheadsError):
        assert parse_bytes(typed, "n") >= 1
    with suppress(ManyheadsError):
        assert 0 < parse_share(typed, "n") < 1
