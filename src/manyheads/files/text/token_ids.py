"""Rows that are tokenized already, as quantisation tools take them."""

import re
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.tables.columns import Layout
from manyheads.files.tables.rows import is_blank, parse_literal

Ids = tuple[int, ...]


def read_token_ids(
    cells: Mapping[str, object], layout: Layout, where: str
) -> Iterator[tuple[Ids, Ids | None]]:
    """Each sequence's ids and segment ids, without its padding. A row may hold a batch of sequences."""
    ids = _sequences(cells, layout.input_ids, where)
    masks = _sequences(cells, layout.attention_mask, where) or [[1] * len(sequence) for sequence in ids]
    segments = _sequences(cells, layout.token_type_ids, where)
    for column, values in ((layout.attention_mask, masks), (layout.token_type_ids, segments)):
        if values and list(map(len, values)) != list(map(len, ids)):
            raise ManyheadsError(
                f"{where}: {column!r} is not as long as {layout.input_ids!r}; tokenize it again"
            )
    for index, mask in enumerate(masks):
        yield tuple(compress(ids[index], mask)), tuple(compress(segments[index], mask)) if segments else None


def _sequences(cells: Mapping[str, object], column: str | None, where: str) -> list[list[int]]:
    if column is None or is_blank(cells[column]):
        return []
    cell: Any = cells[column]
    if isinstance(cell, str):
        # numpy writes a list with spaces alone between the numbers.
        cell = parse_literal(re.sub(r"(?<=\d)\s+(?=\d)", ",", cell))
    batch = cell if isinstance(cell, list | tuple) and cell and isinstance(cell[0], list | tuple) else [cell]
    for sequence in batch:
        if not isinstance(sequence, list | tuple) or not all(map(_is_id, sequence)):
            raise ManyheadsError(
                f"{where}: {column!r} is not a list of whole numbers from 0 up; save all of the tokenizer's output"
            )
    return [list(map(int, sequence)) for sequence in batch]


def _is_id(value: object) -> bool:
    return isinstance(value, int | float) and value >= 0 and value % 1 == 0
