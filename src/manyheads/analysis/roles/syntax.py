"""Heads that follow a dependency relation (Clark et al. 2019, Voita et al. 2019)."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from manyheads.analysis.inspection import Evidence, Findings, RelationScore
from manyheads.analysis.reduction import PatternView, batched, observe
from manyheads.analysis.roles.evidence import (
    RoleContext,
    UnmeasurableError,
)
from manyheads.analysis.roles.words import Words, between_words, words_of
from manyheads.data.probes.grammar import parsed_sentences
from manyheads.data.probes.templates import fits
from manyheads.files.text.treebank import Sentence
from manyheads.heads import HeadId
from manyheads.models.layers import Layer

_PROBES = 56
_ABOVE_BASELINE = 0.1
_ROUNDING = 1e-9
_FEWEST_ARCS = 30
# Weights that are nearly even still peak somewhere, so the partner's mean weight must pass an even one by this.
_ABOVE_EVEN = 0.2

_Label = tuple[str, str]  # an arc's relation and direction


@dataclass
class _Tally:
    """One layer's sums for each label, as [labels, heads]."""

    hits: Tensor
    weights: Tensor
    even: Tensor  # the weight that even attention would give


@dataclass
class _Arcs:
    """The arcs that one kind of layer can follow, by sentence, as rows of source, partner and label."""

    rows: dict[Words, Tensor]
    offsets: dict[_Label, Counter[int]]


def syntactic_role(context: RoleContext) -> Findings:
    """It also records each relation's best head in `context.measured`."""
    tokenizing = context.tokenizing
    hooked = tokenizing.hooked
    probes = parsed_sentences(_PROBES, Random(context.seed))
    sentences = context.treebank or [
        probe for probe in probes if fits(tokenizing, tokenizing.encode(probe.text))
    ]
    parsed = {}
    for sentence in sentences:
        words = words_of(tokenizing, sentence.text, sentence.spans)
        if words:
            parsed[words] = sentence
    layers = [layer for layer in hooked.live_layers if layer.stack != "cross"]
    arcs = {causal: _arcs(parsed, causal) for causal in {layer.causal for layer in layers}}
    if not any(found.offsets for found in arcs.values()):
        raise UnmeasurableError(
            "no sentence has an arc that the model can take in and the tokenizer can place"
        )
    batches = batched(hooked, parsed, lambda words: words.example)
    tallies = {}
    for layer in layers:
        zeros = torch.zeros(len(arcs[layer.causal].offsets), len(layer.head_ids), dtype=torch.float64)
        tallies[layer] = _Tally(zeros, zeros.clone(), zeros.clone())

    def look(view: PatternView) -> None:
        if view.layer in tallies:
            uniform = view.uniform()
            for row, words in enumerate(batches[view.batch]):
                _count(tallies[view.layer], view, uniform, row, words, arcs[view.layer.causal].rows[words])

    observe(hooked, list(batches), "Syntax", look)
    evidence: dict[HeadId, Evidence] = {}
    best: dict[str, RelationScore] = {}
    for layer, tally in tallies.items():
        _judge(layer, tally, arcs[layer.causal].offsets, evidence, best)
    context.measured.syntax = dict(sorted(best.items(), key=lambda entry: -entry[1].count))
    if len(parsed) < len(sentences):
        context.measured.notes.append(
            f"{len(sentences) - len(parsed):,} of the treebank's {len(sentences):,} sentences are past the model's "
            "context and were left out."
        )
    return {"syntactic": evidence}


def _arcs(parsed: dict[Words, Sentence], causal: bool) -> _Arcs:
    found: dict[Words, list[tuple[int, int, _Label]]] = {words: [] for words in parsed}
    for words, sentence in parsed.items():
        apart = words.apart.tolist()
        for word, (governor, relation) in enumerate(zip(sentence.governors, sentence.relations, strict=True)):
            if governor >= 0 and apart[word][governor]:
                both = (
                    (word, governor, (relation, "to_governor")),
                    (governor, word, (relation, "to_dependent")),
                )
                found[words] += [arc for arc in both if not causal or arc[1] < arc[0]]
    counts = Counter(label for rows in found.values() for _, _, label in rows)
    most = {relation: count for (relation, _), count in reversed(counts.most_common())}
    # A causal layer is label_heads in the direction in which most of a relation's arcs look back.
    numbers = {
        label: n
        for n, label in enumerate(label for label, count in counts.items() if count == most[label[0]])
    }
    arcs = _Arcs({}, {label: Counter() for label in numbers})
    for words, rows in found.items():
        kept = [(source, partner, label) for source, partner, label in rows if label in numbers]
        for source, partner, label in kept:
            arcs.offsets[label][partner - source] += 1
        table = [(source, partner, numbers[label]) for source, partner, label in kept]
        arcs.rows[words] = torch.tensor(table, dtype=torch.long).view(-1, 3)
    return arcs


def _count(tally: _Tally, view: PatternView, uniform: Tensor, row: int, words: Words, arcs: Tensor) -> None:
    sources, partners, labels = arcs.T
    weights = between_words(view, row, words, view.pattern)[:, sources]
    even = between_words(view, row, words, uniform)[:, sources]
    largest, chosen = weights.max(-1)
    # The words of a multiword token may have all their pieces in common, and then either counts.
    hits = words.same[partners, chosen] & (largest > 0)

    def at_partner(rows: Tensor) -> Tensor:
        return rows[:, range(len(arcs)), partners].T.double()

    tally.hits.index_add_(0, labels, hits.T.double())
    tally.weights.index_add_(0, labels, at_partner(weights))
    tally.even.index_add_(0, labels, at_partner(even.expand_as(weights)))


def _judge(
    layer: Layer,
    tally: _Tally,
    offsets: dict[_Label, Counter[int]],
    evidence: dict[HeadId, Evidence],
    best: dict[str, RelationScore],
) -> None:
    cases = defaultdict(list)
    for number, ((relation, direction), counter) in enumerate(offsets.items()):
        count = counter.total()
        offset, at_offset = counter.most_common(1)[0]
        accuracies = (tally.hits[number] / count).tolist()
        focused = (tally.weights[number] - tally.even[number] >= _ABOVE_EVEN * count).tolist()
        for head, accuracy, is_focused in zip(layer.heads, accuracies, focused, strict=True):
            score = RelationScore(head, direction, accuracy, at_offset / count, offset, count)
            margin = accuracy - score.baseline
            enough = count >= _FEWEST_ARCS
            earned = enough and is_focused and margin >= _ABOVE_BASELINE - _ROUNDING
            cases[head].append(((earned, enough, margin), relation, score))
            leader = best.get(relation)
            if leader is None or (enough, accuracy) > (leader.count >= _FEWEST_ARCS, leader.accuracy):
                best[relation] = score
    for head, found in cases.items():
        (earned, enough, margin), relation, score = max(found, key=lambda case: case[0])
        direction = "dependent to governor" if score.direction == "to_governor" else "governor to dependent"
        detail = (
            f"Its best relation is {relation}, from {direction}, over {score.count:,} arcs. The best fixed offset, "
            f"{score.offset:+d}, finds {score.baseline:.0%} of them."
        )
        withheld = ""
        if margin >= _ABOVE_BASELINE - _ROUNDING and not earned:
            withheld = (
                f"Its attention is too spread out: the partner gets less than {_ABOVE_EVEN} above an even share."
                if enough
                else f"A label needs {_FEWEST_ARCS} arcs of one relation, and this is over {score.count}."
            )
        threshold = score.baseline + _ABOVE_BASELINE
        evidence[head] = Evidence(score.accuracy, score.baseline, threshold, earned, detail, withheld)
