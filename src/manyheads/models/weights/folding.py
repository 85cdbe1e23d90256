"""A layer's weights with the norms around them folded in, so that they read and write the residual stream itself."""

from dataclasses import replace

import torch
from torch import Tensor

from manyheads.models.layers import Layer
from manyheads.models.weights.norms import Norm, Streams, output_norm, query_key_norms
from manyheads.models.weights.views import HeadWeights, read_weights


def folded_weights(streams: Streams, layer: Layer) -> HeadWeights:
    """All that is left of each norm is its divisor, which depends on the token."""
    weights = read_weights(layer)
    query_norm, key_norm = query_key_norms(layer)
    before_queries = streams.query_read_point(layer).norm
    before_keys = streams.key_read_point(layer).norm
    W_Q, b_Q = _folded(before_queries, weights.W_Q, weights.b_Q, query_norm)
    W_K, b_K = _folded(before_keys, weights.W_K, weights.b_K, key_norm)
    W_V, b_V = _folded(before_keys, weights.W_V, weights.b_V, Norm())
    # Where LayerNorms read the stream, none of them sees its mean.
    W_O = streams.end(layer.in_decoder).norm.centred(output_norm(layer).passed(weights.W_O))
    return replace(weights, W_Q=W_Q, W_K=W_K, W_V=W_V, W_O=W_O, b_Q=b_Q, b_K=b_K, b_V=b_V)


def _folded(before: Norm, matrix: Tensor, bias: Tensor | None, after: Norm) -> tuple[Tensor, Tensor]:
    """`matrix` is [heads, d_model, d_head], and `bias` is [heads, d_head]."""
    bias = torch.zeros_like(matrix[:, 0]) if bias is None else bias
    if before.bias is not None:
        bias = bias + before.bias.to(matrix.device) @ matrix
    return before.folded(after.scaled(matrix).mT).mT, after.scaled(bias[:, None])[:, 0]
