"""Inspections of any shape, filled with seeded random numbers, for pages that no tiny model would give."""

from dataclasses import replace

import numpy as np

from manyheads.analysis.circuits.wiring import (
    PORTS,
    HeadCircuit,
    InductionCircuit,
    Likeness,
    Partner,
    Wiring,
    WritesLittle,
)
from manyheads.analysis.inspection import (
    CoreferenceScore,
    Evidence,
    Inspection,
    LayerOutline,
    Measurements,
    RelationScore,
)
from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.shown import ShownText
from manyheads.heads import HeadId
from manyheads.models.batch import Example
from manyheads.plan import Keep, LayerPlan

# Each layer's heads by their original numbers, with the KV head that each reads.
PRUNED = [{0: 0, 2: 0, 3: 0, 5: 1, 7: 2}, {}, {1: 0}, {0: 0, 1: 0, 4: 1, 6: 1, 7: 2}]


def even(layers, heads, kv_heads=None):
    return [{head: head * (kv_heads or heads) // heads for head in range(heads)}] * layers


def outline(index, kv_by_head, keeps=None):
    kv_of_head = tuple(kv_by_head.values())
    keeps = tuple(keeps or [Keep()] * len(set(kv_of_head)))
    plan = LayerPlan(f"L{index}", 8, max(kv_by_head, default=0) + 1, tuple(kv_by_head), kv_of_head, keeps)
    return LayerOutline(plan.name, "", [HeadId("", index, n) for n in kv_by_head], True, plan)


def made_up(shape, tokens=12):
    random = np.random.default_rng(0)
    layers = [outline(index, kv_by_head) for index, kv_by_head in enumerate(shape)]
    heads = [head for layer in layers for head in layer.heads]

    def each_head(draw):
        return dict(zip(heads, draw(size=len(heads)).tolist(), strict=True))

    findings = {
        role: {head: Evidence(x**9, 0.02, 0.8, x**9 > 0.8) for head, x in each_head(random.random).items()}
        for role in ROLES
    }
    statistics = {name: each_head(random.lognormal) for name in ("entropy", "output_size", "ov_norm")}
    measured = Measurements(
        findings,
        statistics | {"direct_effect": each_head(random.normal)},
        each_head(random.lognormal),
        wiring=_wiring(layers, heads, random),
        syntax={"det": RelationScore(heads[0], "to_governor", 0.939, 0.517, 1, 1800)},
        coreference=CoreferenceScore(heads[-1], 0.86, 0.5, 400),
    )
    labels = [f" w{place}" for place in range(tokens)]
    # Noise over the whole triangle, which compresses worse than any real pattern.
    maps = {
        layer.name: np.tril(random.integers(0, 256, (len(layer.heads), tokens, tokens), dtype=np.uint8))
        for layer in layers
    }
    text = ShownText("".join(labels), Example(list(range(tokens))), labels, None), maps
    width = max(head.head for head in heads) + 1
    config = {"model_type": "gpt2", "n_layer": len(layers), "n_head": width, "n_embd": 64 * width}
    return Inspection("made/up", "causal language model", config, layers, 2048, True, measured, [text])


def with_measured(inspection, **changes):
    return replace(inspection, measured=replace(inspection.measured, **changes))


def _wiring(layers, heads, random):
    def partners(candidates):
        def strongest():
            chosen = random.permutation(len(candidates))[:5]
            scores = sorted(0.03 + random.exponential(0.02, len(chosen)), reverse=True)
            return [Partner(candidates[at], float(score)) for at, score in zip(chosen, scores, strict=True)]

        return {port: strongest() for port in PORTS}

    def circuit(head):
        spectra = np.sort(random.lognormal(size=(2, 64)))[:, ::-1].tolist()
        earlier = [other for other in heads if other.layer < head.layer]
        later = [other for other in heads if other.layer > head.layer]
        pairs = [(" salt", " pepper")] * 5, [(" one", " two")] * 5
        return HeadCircuit(
            1.0, 0.5, *spectra, *pairs, partners(earlier), partners(later), [(" up", " down")] * 5, 0.02, 0.91
        )

    def cosines(count):
        return np.corrcoef(random.normal(size=(count, 12))).reshape(count, count).tolist()

    quarter = max(1, len(heads) // 4)
    claim = WritesLittle(0.4, quarter, quarter // 4, heads[0], 3)
    return Wiring(
        {head: circuit(head) for head in heads},
        0.036,
        [InductionCircuit(heads[0], heads[-1], 0.1, 0.9, 0.2, True)],
        {
            layer.name: Likeness(layer.heads, cosines(len(layer.heads)), cosines(len(layer.heads)))
            for layer in layers
            if layer.heads
        },
        {"output_size": claim, "ov_norm": replace(claim, unimportant=quarter)},
        [],
    )
