"""Q-, K- and V-composition, `|AB| / (|A| |B|)`, between all heads (Elhage et al. 2021).

`|AB|²` is the inner product of `AᵀA` with `BBᵀ`. Each head's matrix is formed once, a tile at a time and only above
the diagonal, so a pair of heads costs `d_model² / 2` multiplications rather than `d_model · d_head²`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.circuits.maps import Factor, Maps
from manyheads.analysis.circuits.wiring import PORTS
from manyheads.models.layers import Layer
from manyheads.models.weights.norms import ReadPoint, Streams
from manyheads.progress import track

_TILE = 128


@dataclass(frozen=True)
class LayerFactors:
    """What a layer's heads write and, by port, what they read."""

    layer: Layer
    writing: Factor
    reading: dict[str, Factor]

    @classmethod
    def of(cls, layer: Layer, maps: Maps) -> "LayerFactors":
        reading = {"q": maps.qk.reading(), "k": maps.qk.writing(), "v": maps.ov.reading()}
        return cls(layer, maps.ov.writing(), reading)


@dataclass(frozen=True)
class _Reader:
    index: int  # of its layer
    port: str
    read_point: ReadPoint


def composition(
    streams: Streams, layers: Sequence[LayerFactors]
) -> dict[str, Float[Tensor, "earlier later"]]:
    """By port, over the heads of `layers` in order. NaN where the one head's output cannot reach the other."""
    sizes = [len(factors.writing) for factors in layers]
    numbers = torch.arange(sum(sizes)).split(sizes)
    scores = {port: torch.full((sum(sizes), sum(sizes)), torch.nan) for port in PORTS}
    # Readers at one depth of one stream see the same writes. A pre-norm stream has only one depth.
    stages = defaultdict(list)
    for index, factors in enumerate(layers):
        for port in PORTS:
            read_point = (
                streams.query_read_point(factors.layer)
                if port == "q"
                else streams.key_read_point(factors.layer)
            )
            stages[read_point.in_decoder, read_point.depth].append(_Reader(index, port, read_point))

    written = [(factors.writing, streams.depth(factors.layer)) for factors in layers]
    for (in_decoder, depth), readers in sorted(stages.items()):
        writers = [
            index for index in range(readers[-1].index) if layers[index].layer.in_decoder == in_decoder
        ]
        for index in writers:
            if written[index][1] < depth:
                written[index] = streams.carried(*written[index], readers[0].read_point), depth
        earlier = [[index for index in writers if index < reader.index] for reader in readers]
        fed = [(reader, indices) for reader, indices in zip(readers, earlier, strict=True) if indices]
        if not fed:
            continue
        blocks = _scores(
            [written[index][0] for index in writers],
            [
                (layers[reader.index].reading[reader.port], sum(sizes[index] for index in indices))
                for reader, indices in fed
            ],
        )
        for (reader, indices), block in zip(fed, blocks, strict=True):
            rows = torch.cat([numbers[index] for index in indices])
            scores[reader.port][rows[:, None], numbers[reader.index]] = block.cpu()
    return scores


def _scores(writing: list[Tensor], reading: list[tuple[Tensor, int]]) -> list[Tensor]:
    """Each reading factor against the first so many of the writing heads."""
    squares = [factor.new_zeros(count, len(factor)) for factor, count in reading]
    starts = range(0, writing[0].shape[-1], _TILE)
    for row, column in track(list(combinations_with_replacement(starts, 2)), "Composition"):
        tiles = torch.cat([_tile(factor, row, column) for factor in writing])
        for square, (factor, count) in zip(squares, reading, strict=True):
            square.addmm_(tiles[:count], _tile(factor, row, column).T, alpha=1 if row == column else 2)
    norms = torch.cat([factor.norm(dim=(1, 2)) for factor in writing])
    return [
        (square.clamp(min=0).sqrt() / norms[:count, None] / factor.norm(dim=(1, 2))).nan_to_num(0, posinf=0)
        for square, (factor, count) in zip(squares, reading, strict=True)
    ]


def _tile(factor: Factor, row: int, column: int) -> Float[Tensor, "heads entries"]:
    return (factor[..., row : row + _TILE].mT @ factor[..., column : column + _TILE]).flatten(1)
