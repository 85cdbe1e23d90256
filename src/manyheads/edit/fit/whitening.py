"""Take gradient steps as if each projection's inputs were white (compare K-FAC; Martens and Grosse 2015).

A few directions of a layer's input have a thousand times the variance of the rest. Plain Adam must keep its steps
small for their sake, and then learns slowly in all the others. That matters after a merge, which leaves a layer far
from its goal. Near the goal, as after pruning, the larger steps add more noise than they gain.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.compute.distributed import all_sum
from manyheads.models.hooks.attention_call import AttentionCall
from manyheads.models.layers import Layer
from manyheads.models.weights.views import matrix_of, qkv_projections

WHITENING_BATCHES = 10  # that the inputs' moments are taken on
_LEAST_MEDIAN = 1e-3  # as a share of the mean variance, for inputs that span few directions


@dataclass(frozen=True)
class Whitener:
    matrix: Float[Tensor, "inputs inputs"]  # symmetric
    inputs_first: bool  # whether the weight is stored as [inputs, outputs]

    def __call__(self, change: Tensor) -> Tensor:
        """`change` has the weight's shape."""
        if self.inputs_first:
            return nn.functional.linear(change.T, self.matrix, None).T.contiguous()
        return nn.functional.linear(change, self.matrix, None)


Whiteners = dict[Tensor, Whitener]  # by weight


def layer_whiteners(layer: Layer, calls: Sequence[AttentionCall]) -> Whiteners:
    """For a self-attention layer's Q, K, V and O, from what each of them read in these calls."""

    def inverse_root(tensors: Iterable[Tensor]) -> Tensor:
        batches = (tensor.flatten(0, 1).float() for tensor in tensors)
        moments = sum(((rows.T @ rows).cpu() for rows in batches), torch.zeros(()))
        return _inverse_root(all_sum(moments))

    query, *keys_and_values = qkv_projections(layer)
    roots = {
        query: inverse_root(call.inputs for call in calls),
        layer.out: inverse_root(call.z for call in calls),
    }
    roots |= dict.fromkeys(keys_and_values, roots[query])
    whiteners: Whiteners = {}
    for projection, root in roots.items():
        weight = projection.get_parameter("weight")
        inputs_first = matrix_of(projection).stride() == weight.stride()
        whiteners[weight] = Whitener(root.to(weight.device), inputs_first)
    return whiteners


def _inverse_root(moments: Float[Tensor, "inputs inputs"]) -> Float[Tensor, "inputs inputs"]:
    """It leaves a direction of median variance as it is, and enlarges none by much."""
    variances, directions = torch.linalg.eigh(moments)
    variances = variances.clamp(min=0)
    typical = variances.median().clamp(min=_LEAST_MEDIAN * variances.mean()) + 1e-30
    return (directions * (2 / (1 + variances / typical)).sqrt()) @ directions.T
