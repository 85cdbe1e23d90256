"""The size of each head's OV map, and whether a head that writes little can go."""

from collections.abc import Mapping

import numpy as np

from manyheads.analysis.circuits.maps import layer_maps
from manyheads.analysis.circuits.wiring import WritesLittle
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.reduction import by_head
from manyheads.heads import HeadId
from manyheads.models.weights.norms import Streams

Scores = Mapping[HeadId, float]


def ov_norm(ranker: Ranker) -> dict[HeadId, float]:
    hooked = ranker.hooked
    streams = Streams(hooked)
    return by_head(
        {
            layer: layer_maps(hooked, streams, layer).ov.writing().norm(dim=(1, 2))
            for layer in hooked.live_layers
        }
    )


def writes_little(statistics: Mapping[str, Scores], importance: Scores) -> dict[str, WritesLittle]:
    """The verdict for each measure of writing among `statistics` that can give one."""
    found = {}
    for name in ("ov_norm", "output_size"):
        sizes = statistics.get(name, {})
        heads = [head for head in importance if head in sizes]
        quarter = len(heads) // 4
        writing = [sizes[head] for head in heads]
        mattering = [importance[head] for head in heads]
        if not quarter or len(set(writing)) == 1 or len(set(mattering)) == 1:
            continue
        quiet = sorted(heads, key=sizes.__getitem__)[:quarter]
        ranked = sorted(heads, key=importance.__getitem__, reverse=True)
        exception = max(quiet, key=importance.__getitem__)
        found[name] = WritesLittle(
            float(np.corrcoef(_ranks(writing), _ranks(mattering))[0, 1]),
            quarter,
            len(set(quiet) & set(ranked[-quarter:])),
            exception,
            ranked.index(exception) + 1,
        )
    return found


def _ranks(values: list[float]) -> list[float]:
    """Ties share their mean rank."""
    ordered = np.sort(values)
    return ((ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2).tolist()
