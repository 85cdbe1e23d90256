"""Try something on every head in turn, running only the blocks from that head's upward."""

from collections.abc import Callable, Sequence

from manyheads.models.batch import Batch
from manyheads.models.layers import Layer
from manyheads.models.replay import Replay, blocks_of
from manyheads.models.subject import Subject
from manyheads.progress import track
from manyheads.shapes.ids import HeadId

# Changes the layer for one head, runs the batch, and returns what it measured.
Trial = Callable[[Layer, HeadId], float]


def sweep(
    subject: Subject, batches: Sequence[Batch], description: str, prepare: Callable[[Batch], Trial]
) -> dict[HeadId, float]:
    """Each head's sum over the batches. `prepare` sees the intact model."""
    totals = dict.fromkeys(subject.heads, 0.0)
    blocks = blocks_of(subject)
    steps = [(batch, layer, head) for batch in batches for layer in subject.layers for head in layer.heads]
    replay = None
    for batch, layer, head in track(steps, description):
        if replay is None or replay.batch is not batch:
            replay, trial = Replay(subject, batch), prepare(batch)
        while replay.depth < blocks.index(layer.block):
            replay = replay.advanced()
        with replay.resumed():
            totals[head] += trial(layer, head)
    return totals
