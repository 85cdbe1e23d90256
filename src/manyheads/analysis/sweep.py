"""Try something on every head in turn, running only the blocks from that head's upward."""

from collections.abc import Callable, Sequence

from manyheads.heads import HeadId
from manyheads.models.batch import Batch
from manyheads.models.hooks.replay import Replay, blocks_of
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.progress import track

# Changes the layer for one head, runs the batch, and returns what it measured.
Trial = Callable[[Layer, HeadId], float]


def sweep(
    hooked: HookedModel, batches: Sequence[Batch], description: str, prepare: Callable[[Batch], Trial]
) -> dict[HeadId, float]:
    """Each head's sum over the batches. `prepare` sees the intact model."""
    totals = dict.fromkeys(hooked.heads, 0.0)
    blocks = blocks_of(hooked)
    steps = [(batch, layer, head) for batch in batches for layer in hooked.layers for head in layer.heads]
    replay = None
    for batch, layer, head in track(steps, description):
        if replay is None or replay.batch is not batch:
            replay = Replay(hooked, batch)
            trial = prepare(batch)
        while replay.depth < blocks.index(layer.block):
            replay = replay.advanced()
        with replay.resumed():
            totals[head] += trial(layer, head)
    return totals
