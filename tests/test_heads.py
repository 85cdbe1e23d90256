from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId, parse_head, parse_heads, require_known

heads = st.builds(
    HeadId, st.sampled_from(["", "enc", "dec", "cross"]), st.integers(0, 9999), st.integers(0, 999)
)


@given(heads)
def test_every_spelling_names_the_same_head(head):
    dotted = f"{head.stack}.{head.layer}.{head.head}".removeprefix(".")
    spellings = [str(head), str(head).lower(), str(head).upper(), f" {head}\n", dotted]
    assert {parse_head(spelling) for spelling in spellings} == {head}


@given(st.lists(heads), st.sampled_from([",", " ", ", ", " ; ", "\n"]))
def test_lists_keep_their_order_and_drop_repeats(listed, separator):
    names = [str(head) for head in listed * 2]
    assert parse_heads(separator.join(names)) == parse_heads(names) == list(dict.fromkeys(listed))


@given(st.text("LlHh0159.enc -", max_size=10) | st.text())
def test_any_text_gives_a_head_or_a_refusal(typed):
    with suppress(ManyheadsError):
        head = parse_head(typed)
        assert min(head.layer, head.head) >= 0
        assert parse_head(str(head)) == head


@pytest.mark.parametrize("typed", ["", "5", "L5", "L-1H2", "L5H10x", "5.10.2", "mid.L1H1", 5.10])
def test_what_is_no_id_is_refused_with_an_example(typed):
    with pytest.raises(ManyheadsError, match="L5H10"):
        parse_head(typed)


def test_ids_sort_by_number():
    assert [str(head) for head in sorted(parse_heads("10.0 2.10 2.9"))] == ["L2H9", "L2H10", "L10H0"]


def test_an_unknown_head_is_refused_with_the_range():
    known = [HeadId("", layer, head) for layer in range(2) for head in range(4)]
    require_known(known, known)
    with pytest.raises(ManyheadsError, match="no head L2H0; its heads run from L0H0 to L1H3"):
        require_known(parse_heads("0.0 2.0"), known)
