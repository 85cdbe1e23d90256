"""Find induction circuits in the weights, and confirm them by ablation (Elhage et al. 2021, Olsson et al. 2022)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from manyheads.analysis.circuits.composition import LayerFactors
from manyheads.analysis.circuits.maps import layer_maps
from manyheads.analysis.circuits.wiring import InductionCircuit
from manyheads.analysis.inspection import Findings
from manyheads.analysis.reduction import PatternView, Term, mean_scores
from manyheads.analysis.roles.repeats import RepeatProbes, induction_term
from manyheads.heads import HeadId
from manyheads.models.hooks.sites import ablated, recording
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import Streams

_PROBES = 2
# A head that spreads over the last few tokens can serve too, so this asks less than the role does.
_LOOKS_BACK = 0.3
_MOST_UPSTREAM = 4
_TIMES_CHANCE = 1.5
_FALL = 0.1


def induction_circuits(
    hooked: HookedModel, streams: Streams, probes: RepeatProbes, findings: Findings
) -> list[InductionCircuit]:
    pairs = _candidates(hooked, streams, probes, findings)
    if not pairs:
        return []
    probes = replace(probes, examples=probes.examples[:_PROBES])

    def induction(heads: Sequence[HeadId]) -> dict[HeadId, float]:
        def reduce(view: PatternView) -> Iterator[tuple[str, Term]]:
            if view.layer.stack != "cross":
                yield "induction", induction_term(view, probes)

        last = [layer for layer in hooked.layers if set(layer.heads) & set(heads)][-1]
        batches = hooked.batches(probes.examples)
        return mean_scores(hooked, batches, "Induction circuits", reduce, last.attention)["induction"].by_head

    with recording(hooked.layers, "z") as outputs:
        intact = induction([downstream for _, downstream in pairs])
    means = {layer: z.float().mean((0, 1)) for layer, z in outputs.items()}
    circuits = []
    for upstream in dict.fromkeys(upstream for upstream, _ in pairs):
        fed = [downstream for source, downstream in pairs if source == upstream]
        with ablated(hooked.layers, [upstream], means):
            after = induction(fed)
        for head in fed:
            confirmed = after[head] <= (1 - _FALL) * intact[head]
            circuits.append(
                InductionCircuit(upstream, head, pairs[upstream, head], intact[head], after[head], confirmed)
            )
    return sorted(circuits, key=lambda circuit: circuit.ablated - circuit.induction)


def _candidates(
    hooked: HookedModel, streams: Streams, probes: RepeatProbes, findings: Findings
) -> dict[tuple[HeadId, HeadId], float]:
    """The K-composition of the pairs that stand above chance, at the distance over which the probes repeat."""
    previous = findings.get("previous_token", {})
    looking_back = [head for head, found in previous.items() if found.earned or found.score >= _LOOKS_BACK]
    upstream = sorted(looking_back, key=lambda head: -previous[head].score)[:_MOST_UPSTREAM]
    downstream = [head for head, found in findings.get("induction", {}).items() if found.earned]
    locations = {head: (layer, index) for layer in hooked.layers for index, head in enumerate(layer.heads)}

    @cache
    def factors(head: HeadId) -> LayerFactors:
        layer, index = locations[head]
        return LayerFactors.of(layer, layer_maps(hooked, streams, layer, probes.length - 1).of_heads([index]))

    def score(earlier: LayerFactors, later: LayerFactors) -> float:
        written = streams.carried(
            earlier.writing[0], streams.depth(earlier.layer), streams.key_read_point(later.layer)
        )
        read = later.reading["k"][0]
        return ((written @ read.T).norm() / written.norm() / read.norm()).nan_to_num(0).item()

    scores = {
        (earlier, later): score(factors(earlier), factors(later))
        for earlier in upstream
        for later in downstream
        if earlier.stack == later.stack and earlier.layer < later.layer
    }
    return {pair: found for pair, found in scores.items() if found >= _TIMES_CHANCE * hooked.d_model**-0.5}
