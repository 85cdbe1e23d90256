"""Heads that attend to an item of a series and raise the next one (Gould et al. 2023)."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random
from statistics import fmean

import torch
from torch import Tensor

from manyheads.analysis.inspection import Findings
from manyheads.analysis.outputs import at_the_unembedding
from manyheads.analysis.reduction import batched
from manyheads.analysis.roles.evidence import (
    RoleContext,
    UnmeasurableError,
    judge,
    require_logits,
)
from manyheads.data.probes.templates import SuccessorProbe, successor_probes
from manyheads.models.batch import Batch
from manyheads.models.hooks.sites import add_hook, recording
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.embeddings import unembedding
from manyheads.models.weights.norms import Streams
from manyheads.progress import track

_PER_SERIES = 7
_FEWEST = 16
_AT_LEAST = 0.5
_ATTENTION = 0.2


def successor_role(context: RoleContext) -> Findings:
    hooked = context.tokenizing.hooked
    if hooked.kind != Kind.CAUSAL:
        return {}
    require_logits(hooked)
    probes = successor_probes(context.tokenizing, _PER_SERIES, Random(context.seed))
    if len(probes) < _FEWEST:
        raise UnmeasurableError(
            "the tokenizer splits the numbers, days and months, or they do not fit the context"
        )
    rows = defaultdict(list)
    for batch, asked in track(batched(hooked, probes, lambda probe: probe.encoded.example).items(), "Series"):
        for layer, measures in _measure(hooked, batch, asked).items():
            rows[layer].append(measures)

    chance = fmean(1 / len(probe.series) for probe in probes)
    evidence = {}
    for layer in hooked.live_layers:
        means = torch.cat(rows[layer]).mean(0).tolist()
        for head, (score, attention) in zip(layer.heads, means, strict=True):
            detail = (
                f"It gives {attention:.2f} of its attention to the latest item; a label needs {_ATTENTION}."
            )
            objection = "" if attention >= _ATTENTION else "It attends too little to the latest item."
            evidence[head] = judge(score, chance, _AT_LEAST, detail, objection)
    return {"successor": evidence}


def _measure(hooked: HookedModel, batch: Batch, probes: Sequence[SuccessorProbe]) -> dict[Layer, Tensor]:
    """As [batch, heads, 2]: whether the head raises the due item most, and its attention to the latest."""
    rows = range(len(probes))
    last = [len(probe.encoded.ids) - 1 for probe in probes]
    attention = {}

    def look(layer: Layer, pattern: Tensor) -> None:
        attention[layer] = pattern[rows, :, last, [probe.latest for probe in probes]]

    with add_hook(hooked.layers, "pattern", look), recording(hooked.layers, "z") as outputs:
        hooked.run(batch)

    streams = Streams(hooked)
    readings = [unembedding(hooked, probe.series) for probe in probes]
    found = {}
    for layer, z in outputs.items():
        arriving = at_the_unembedding(streams, layer, z[rows, last].float()).to(hooked.device)
        hits = [
            (row @ reading.T).argmax(-1) == probe.due
            for row, reading, probe in zip(arriving, readings, probes, strict=True)
        ]
        found[layer] = torch.stack([torch.stack(hits).to(attention[layer]), attention[layer]], -1)
    return found
