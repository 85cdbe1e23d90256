"""An even sample of input of any size, read once in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

from manyheads.files.text.records import Record

Item = TypeVar("Item")


def subsample(items: Iterable[Item], size: Callable[[Item], int], budget: int) -> tuple[list[Item], int]:
    """Every nth item, and n: the smallest power of two at which they fit the budget."""
    kept: list[Item] = []
    stride = 1
    total = 0
    for index, item in enumerate(items):
        if index % stride == 0:
            kept.append(item)
            total += size(item)
            if total > budget and len(kept) > 2:
                kept = kept[::2]
                stride *= 2
                total = sum(map(size, kept))
    return kept, stride


def spread_evenly(sizes: Sequence[int], budget: int) -> list[int]:
    """The indices of evenly spread items whose sizes sum to no more than the budget; at least one."""
    count = min(len(sizes), max(1, budget * len(sizes) // max(1, sum(sizes))))
    while True:
        indices = [(2 * step + 1) * len(sizes) // (2 * count) for step in range(count)]
        if count <= 1 or sum(sizes[index] for index in indices) <= budget:
            return indices
        count -= 1 + count // 200


def pieces(records: Iterable[Record], characters: int) -> Iterator[Record]:
    """Join lines of running text, and cut long texts, into pieces of about this many characters."""
    pending: list[str] = []
    length = 0
    for record in records:
        if not record.running:
            yield from _cut(Record("".join(pending), running=True), characters)
            if record.ids:
                yield from _cut_ids(record, characters)
            elif record.text and record.pair is None and record.target is None:
                yield from _cut(record, characters)
            else:
                yield record
            pending = []
            length = 0
            continue
        pending.append(record.text)
        length += len(record.text)
        if length >= characters:
            *whole, rest = _cut(Record("".join(pending), running=True), characters)
            yield from whole
            pending = [rest.text]
            length = len(rest.text)
    yield from _cut(Record("".join(pending), running=True), characters)


def clipped(record: Record, characters: int) -> Record:
    """The record with no text in it longer than this."""
    if record.messages:
        ends = accumulate(len(message["content"]) for message in record.messages)
        kept = record.messages[: sum(end < characters for end in ends) + 1]
        return replace(
            record, messages=tuple({**turn, "content": turn["content"][:characters]} for turn in kept)
        )
    if max(len(text or "") for text in (record.text, record.pair, record.target)) <= characters:
        return record
    pair, target = (text and text[:characters] for text in (record.pair, record.target))
    return replace(record, text=record.text[:characters], pair=pair, target=target)


def _cut(record: Record, characters: int) -> Iterator[Record]:
    text = record.text
    start = 0
    while start < len(text):
        # Before a space, where there is one near, so that no word is split.
        space = text.find(" ", start + characters, start + characters + 100)
        end = start + characters if space < 0 else space
        yield replace(record, text=text[start:end])
        start = end


def _cut_ids(record: Record, length: int) -> Iterator[Record]:
    ids = record.ids or ()
    for start in range(0, len(ids), length):
        part = slice(start, start + length)
        yield replace(record, ids=ids[part], type_ids=record.type_ids and record.type_ids[part])
