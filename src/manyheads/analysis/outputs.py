"""The mean of each head's output, and how much what it writes varies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.reduction import by_head
from manyheads.compute.distributed import all_sum, shard
from manyheads.heads import HeadId
from manyheads.models.batch import Batch
from manyheads.models.hooks.residual import watching_output_scale, watching_residual
from manyheads.models.hooks.sites import recording
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel, require_finite
from manyheads.models.weights.norms import Streams, output_norm
from manyheads.models.weights.views import is_plain, matrix_of
from manyheads.progress import track


@dataclass
class _Moments:
    """Weighted sums over tokens of one vector a head, and of the products of each pair of heads' vectors."""

    weight: float = 0.0
    first: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    second: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    def add(self, vectors: Float[Tensor, "heads tokens size"], weights: Tensor) -> None:
        by_token = vectors.transpose(0, 1)
        self.weight += weights.sum().item()
        self.first = self.first + (weights @ vectors).cpu().double()
        self.second = (
            self.second + weights.cpu().double() @ (by_token @ by_token.mT).flatten(1).cpu().double()
        )

    def __add__(self, other: "_Moments") -> "_Moments":
        return _Moments(self.weight + other.weight, self.first + other.first, self.second + other.second)

    def scatter(self) -> Float[Tensor, "heads heads"]:
        return self.second.view(len(self.first), -1) - self.first @ self.first.T / max(self.weight, 1e-30)


@dataclass(frozen=True)
class HeadOutputs:
    means: dict[Layer, Tensor]  # [heads, d_head]
    # The root mean square of what a head writes, less its mean, as a share of the residual stream's size.
    # Empty where the output weights or the stream cannot be read.
    variation: dict[HeadId, float]
    covariance: dict[Layer, Tensor]  # [heads, heads], of the same; its diagonal is the variation squared


class OutputMoments:
    """Running sums of the heads' outputs, over the forward passes that it watches."""

    def __init__(self, hooked: HookedModel) -> None:
        self._layers = layers = hooked.live_layers
        self._sums = {
            layer: torch.zeros(len(layer.head_ids), layer.d_head, dtype=torch.float64) for layer in layers
        }
        self._counts = dict.fromkeys(layers, 0)
        self._relative = {layer: _Moments() for layer in layers if layer.spec and is_plain(layer.out)}

    @contextmanager
    def watching(self, batch: Batch) -> Iterator[None]:
        """The model must run on the batch once within this, through its last block."""
        stream_sizes: dict[Layer, Tensor] = {}
        scales: dict[Layer, Tensor] = {}

        def note_size(layer: Layer, stream: Tensor) -> None:
            stream_sizes[layer] = stream.detach().float().norm(dim=-1)

        with (
            recording(self._layers, "z") as outputs,
            watching_residual(self._layers, note_size),
            watching_output_scale(self._layers, scales.__setitem__),
        ):
            yield
        for layer in self._layers:
            real = batch.queries(layer)[1]
            z = outputs.pop(layer).detach()[real].float()
            require_finite(z, f"head outputs in {layer.name}")
            self._sums[layer] += z.sum(0).cpu()
            self._counts[layer] += len(z)
            if layer in self._relative:
                # Each token counts against its own stream, since the first token's is far the largest.
                share = (scales.get(layer, 1) / stream_sizes[layer]).nan_to_num(posinf=0)
                W_O = matrix_of(layer.out).float().unflatten(0, z.shape[1:])
                self._relative[layer].add(z.transpose(0, 1) @ W_O, share[real].square())

    def result(self) -> HeadOutputs:
        counts = {layer: all_sum(count) for layer, count in self._counts.items()}
        covariance = {
            layer: all_sum(moments).scatter() / counts[layer] for layer, moments in self._relative.items()
        }
        variation = {layer: matrix.diagonal().clamp(min=0).sqrt() for layer, matrix in covariance.items()}
        means = {layer: (all_sum(total) / counts[layer]).float() for layer, total in self._sums.items()}
        return HeadOutputs(means, by_head(variation), covariance)


def head_outputs(hooked: HookedModel, batches: Sequence[Batch]) -> HeadOutputs:
    moments = OutputMoments(hooked)
    for batch in track(shard(batches).values(), "Mean outputs"):
        with moments.watching(batch):
            hooked.run(batch, until=hooked.layers[-1].block)
    return moments.result()


def at_the_unembedding(
    streams: Streams, layer: Layer, z: Float[Tensor, "rows heads d_head"]
) -> Float[Tensor, "rows heads d_model"]:
    """What each head writes, as it reaches the unembedding by the direct path, but for the norms' divisors."""
    W_O = matrix_of(layer.out).float().unflatten(0, z.shape[1:])
    written = output_norm(layer).passed(torch.einsum("rhd,hdm->rhm", z, W_O))
    end = streams.end(layer.in_decoder)
    return end.norm.passed(streams.carried(written, streams.depth(layer), end))
