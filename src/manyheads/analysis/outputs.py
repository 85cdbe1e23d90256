"""The mean of each head's output, and how much what it writes varies."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from manyheads.analysis.reduction import by_head
from manyheads.models.batch import Batch
from manyheads.models.gates import gated
from manyheads.models.layers import Layer
from manyheads.models.residual import watching_output_scale, watching_residual
from manyheads.models.subject import Subject, require_finite
from manyheads.models.weights import is_plain, matrix_of
from manyheads.progress import track
from manyheads.shapes.ids import HeadId


@dataclass
class _Moments:
    weight: float = 0.0
    first: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    second: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    def add(self, z: Tensor, weights: Tensor) -> None:
        weighted = z * weights[:, None, None]
        self.weight += weights.sum().item()
        self.first = self.first + weighted.sum(0).cpu().double()
        self.second = self.second + torch.einsum("thd,the->hde", weighted, z).cpu().double()

    @property
    def scatter(self) -> Tensor:
        return self.second - self.first[:, :, None] * self.first[:, None, :] / max(self.weight, 1e-30)


@dataclass(frozen=True)
class HeadOutputs:
    means: dict[Layer, Tensor]  # [heads, d_head]
    # The root mean square of what a head writes, less its mean, as a share of the residual stream's size.
    # Empty where the output weights or the stream cannot be read.
    variation: dict[HeadId, float]


def head_outputs(subject: Subject, batches: Sequence[Batch]) -> HeadOutputs:
    layers = subject.live_layers
    plain = {layer: _Moments() for layer in layers}
    relative = {layer: _Moments() for layer in layers if layer.site and is_plain(layer.out)}
    outputs: dict[Layer, Tensor] = {}
    stream_sizes: dict[Layer, Tensor] = {}
    scales: dict[Layer, Tensor] = {}
    with (
        gated(layers, outputs.__setitem__),
        watching_residual(
            layers, lambda layer, stream: stream_sizes.update({layer: stream.float().norm(dim=-1)})
        ),
        watching_output_scale(layers, scales.__setitem__),
    ):
        for batch in track(batches, "Mean outputs"):
            subject.run(batch, until=subject.layers[-1].block)
            for layer in layers:
                real = batch.queries(layer)[1]
                z = outputs.pop(layer)[real].float()
                require_finite(z, f"head outputs in {layer.name}")
                plain[layer].add(z, torch.ones_like(z[:, 0, 0]))
                if layer in relative:
                    # Each token counts against its own stream, since the first token's is far the largest.
                    share = (scales.get(layer, 1) / stream_sizes[layer]).nan_to_num(posinf=0)
                    relative[layer].add(z, share[real].square())

    variation = {}
    for layer, moments in relative.items():
        W_O = matrix_of(layer.out).float().unflatten(0, (len(layer.numbers), layer.d_head))
        variance = (moments.scatter * (W_O @ W_O.mT).cpu()).sum((1, 2)) / plain[layer].weight
        variation[layer] = variance.clamp(min=0).sqrt()
    means = {layer: (moments.first / moments.weight).float() for layer, moments in plain.items()}
    return HeadOutputs(means, by_head(variation))
