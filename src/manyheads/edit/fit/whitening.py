"""Take gradient steps as if each projection's inputs were white (compare K-FAC; Martens and Grosse 2015).

A few directions of a layer's input have a thousand times the variance of the rest. Plain Adam must keep its steps
small for their sake, and then learns slowly in all the others.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.models.batch import Batch
from manyheads.models.hooks.attention_call import AttentionCall, catching
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import matrix_of, qkv_projections
from manyheads.runtime.distributed import all_sum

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


class _InputMoments:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._sums: dict[str, Tensor] = {}

    def add(self, call: AttentionCall) -> None:
        seen = {"inputs": call.inputs, "z": call.z}
        if self._layer.stack == "cross":
            seen["source"] = call.source
        for name, tensor in seen.items():
            rows = tensor.flatten(0, 1).float()
            self._sums[name] = self._sums.get(name, 0) + (rows.T @ rows).cpu()

    def whiteners(self) -> Whiteners:
        is_cross = self._layer.stack == "cross"
        names = ["inputs", "z", "source"] if is_cross else ["inputs", "z"]
        matrices = {name: _inverse_root(all_sum(self._sums.get(name, 0))) for name in names}
        query, *others = qkv_projections(self._layer)
        reads = {query: "inputs", self._layer.out: "z"} | dict.fromkeys(
            others, "source" if is_cross else "inputs"
        )
        found: Whiteners = {}
        for projection, name in reads.items():
            weight = projection.get_parameter("weight")
            inputs_first = matrix_of(projection).stride() == weight.stride()
            found[weight] = Whitener(matrices[name].to(weight.device), inputs_first)
        return found


def layer_whiteners(layer: Layer, calls: Iterable[AttentionCall]) -> Whiteners:
    moments = _InputMoments(layer)
    for call in calls:
        moments.add(call)
    return moments.whiteners()


def model_whiteners(hooked: HookedModel, batches: Iterable[Batch]) -> Whiteners:
    moments = {layer: _InputMoments(layer) for layer in hooked.live_layers}
    for batch in batches:
        with ExitStack() as hooks:
            calls = [hooks.enter_context(catching(layer)) for layer in moments]
            hooked.run(batch)
        for call in calls:
            moments[call.layer].add(call)
    return {weight: whitener for each in moments.values() for weight, whitener in each.whiteners().items()}


def _inverse_root(moments: Float[Tensor, "inputs inputs"]) -> Float[Tensor, "inputs inputs"]:
    """It leaves a direction of median variance as it is, and enlarges none by much."""
    variances, directions = torch.linalg.eigh(moments)
    variances = variances.clamp(min=0)
    typical = variances.median().clamp(min=_LEAST_MEDIAN * variances.mean()) + 1e-30
    return (directions * (2 / (1 + variances / typical)).sqrt()) @ directions.T
