"""The multi-head attention layer and its cache."""

from manyheads.nn.attention import AttentionOutput, MultiHeadAttention
from manyheads.nn.cache import KVCache

__all__ = ["AttentionOutput", "KVCache", "MultiHeadAttention"]
