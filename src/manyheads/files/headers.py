"""The former home of `rows`."""

from manyheads.files.rows import Row, named_texts

__all__ = ["Row", "named_texts"]
