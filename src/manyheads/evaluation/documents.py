"""Held-out text at the length that a model was made for. On shorter text its windows would never act."""

from collections.abc import Mapping, Sequence
from typing import Any

from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.abilities.items import LONG_CONTEXT
from manyheads.models.batch import Example
from manyheads.plan import Plan

_NEARLY_FULL = 0.9


def windowed_context(record: Mapping[str, Any] | None) -> int | None:
    """The context that a checkpoint's windows were last chosen for, if it has any."""
    if not record or not Plan.from_record(record).is_windowed:
        return None
    contexts = [edit["context"] for edit in record.get("edits", ()) if edit.get("context")]
    return contexts[-1] if contexts else LONG_CONTEXT


def as_documents(
    tokenizing: Tokenizing, passages: Sequence[Example], length: int, fewest: int = 1
) -> list[Example]:
    """The passages joined, and cut into documents of `length` tokens, or into `fewest` shorter ones."""
    before, after = tokenizing.default_specials
    ids: list[int] = []
    for passage in passages:
        framed = tokenizing.with_default_specials(passage.ids)
        ids += framed[len(before) : len(framed) - len(after)]
    size = min(length - len(before) - len(after), len(ids) // fewest)
    starts = range(0, len(ids) - size + 1, size) if size > 1 else ()
    return [Example([*before, *ids[start : start + size], *after]) for start in starts]


def shortfall_notes(text: Sequence[Example], length: int) -> list[str]:
    longest = max(map(len, text), default=length)
    if longest >= _NEARLY_FULL * length:
        return []
    return [
        f"The text to score on has no passage of {length:,} tokens, so perplexity and divergence are measured at "
        f"{longest:,}, where less can go wrong. Give longer text with --data."
    ]
