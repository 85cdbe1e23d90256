"""Find the circuit behind a task, and measure its faithfulness on prompts that it was not chosen on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from manyheads.analysis.tracing.edges import Edges, Graph, Subgraph
from manyheads.analysis.tracing.refining import refined_strengths
from manyheads.analysis.tracing.runs import Runs
from manyheads.analysis.tracing.task import Metric
from manyheads.data.prompts import TokenizedPrompt
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.graph import Decoder
from manyheads.models.model import require_finite
from manyheads.progress import track

_CURVE_SIZES = (1 / 30, 1 / 10, 1 / 4, 1 / 2, 2, 4)  # as multiples of the circuit's
_FEWEST_TO_SPLIT = 4


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    input: str | None  # q, k or v for an edge into a head
    score: float


@dataclass(frozen=True)
class CurvePoint:
    edges: int
    faithfulness: float
    error: float | None  # the standard error over the prompts


@dataclass(frozen=True)
class FoundCircuit:
    edges: list[Edge]  # strongest first
    heads: list[str]  # strongest first
    measured: CurvePoint
    curve: list[CurvePoint]
    total_edges: int
    chosen_on: list[int]  # the prompts' indices
    measured_on: list[int]
    notes: list[str]


def find_circuit(
    decoder: Decoder, prompts: Sequence[TokenizedPrompt], metric: Metric | None, size: int, seed: int
) -> FoundCircuit:
    graph = Graph(decoder)
    total = int(graph.all_edges.sum())
    chosen_on, measured_on = _split(prompts, seed)
    choosing = Runs(decoder, [prompts[index] for index in chosen_on], metric, graph.bytes_per_token)
    measuring = Runs(decoder, [prompts[index] for index in measured_on], metric, graph.bytes_per_token)
    clean, corrupt = measuring.values()
    if (clean - corrupt).mean().abs() <= 1e-6 * clean.abs().mean():
        raise ManyheadsError(
            "the corrupted prompts leave the metric as it was, so there is no circuit to find; "
            "corrupt the words that decide the answer"
        )

    scores = score_edges(graph, choosing)
    # Edges that work against the answer count too. Without them the circuit would do better than the model.
    strengths = scores.abs()
    if 0 < size < total:
        strengths = refined_strengths(graph, strengths, size, choosing, seed)
    edges = graph.strongest(strengths, size)

    others = [graph.strongest(strengths, round(multiple * min(size, total))) for multiple in _CURVE_SIZES]
    circuits = {int(kept.sum()): kept for kept in (torch.zeros_like(edges), *others, graph.all_edges, edges)}
    curve = [
        _faithfulness(graph, circuits[count], measuring, clean, corrupt)
        for count in track(sorted(circuits), "Running circuits")
    ]

    listed = _listed(graph, edges, scores)
    measured = next(point for point in curve if point.edges == len(listed))
    notes = []
    if chosen_on == measured_on:
        notes.append(
            f"With fewer than {_FEWEST_TO_SPLIT} different prompts, faithfulness was measured on the prompts that "
            "the edges were chosen on, which flatters it."
        )
    if len(listed) < min(size, total):
        notes.append(
            f"Only {len(listed):,} of the strongest edges join into paths from the embedding to the logits."
        )
    return FoundCircuit(listed, _ranked_heads(listed), measured, curve, total, chosen_on, measured_on, notes)


def score_edges(graph: Graph, runs: Runs) -> Tensor:
    """Every edge's mean score in the whole model."""
    whole = Subgraph(graph, graph.all_edges)
    scores = torch.zeros(graph.all_edges.shape)
    for batch in track(runs, "Scoring edges", total=len(runs)):
        scores += whole.score(batch)
    require_finite(scores, "gradients")
    return scores / runs.prompts


def _faithfulness(graph: Graph, edges: Edges, runs: Runs, clean: Tensor, corrupt: Tensor) -> CurvePoint:
    """The share of the gap between the corrupted and the clean metric that the circuit restores when it is run."""
    subgraph = Subgraph(graph, edges)
    restored = torch.cat([batch.metric(subgraph.run(batch)) for batch in runs]).cpu().double() - corrupt
    require_finite(restored, "outputs")
    gap = clean - corrupt
    ratio = restored.mean() / gap.mean()
    error = None
    if len(gap) > 1:
        error = ((restored - ratio * gap).std() / gap.mean().abs()).item() / len(gap) ** 0.5
    return CurvePoint(int(edges.sum()), ratio.item(), error)


def _split(prompts: Sequence[TokenizedPrompt], seed: int) -> tuple[list[int], list[int]]:
    """Half of the prompts to choose on, and half to measure on. Repeats of a prompt stay on one side."""
    by_tokens = defaultdict(list)
    for index, prompt in enumerate(prompts):
        if prompt.corrupt:
            by_tokens[tuple(prompt.example.ids)].append(index)
    distinct = list(by_tokens.values())
    Random(seed).shuffle(distinct)
    halves = (distinct[::2], distinct[1::2]) if len(distinct) >= _FEWEST_TO_SPLIT else (distinct, distinct)
    first, second = (sorted(index for repeats in half for index in repeats) for half in halves)
    return first, second


def _listed(graph: Graph, edges: Edges, scores: Tensor) -> list[Edge]:
    listed = []
    for target, source in edges.nonzero().tolist():
        node, input_name = graph.targets[target]
        listed.append(Edge(graph.sources[source], node, input_name, scores[target, source].item()))
    return sorted(listed, key=lambda edge: -abs(edge.score))


def _ranked_heads(edges: Sequence[Edge]) -> list[str]:
    """By the summed magnitudes of each head's edges, in and out."""
    strengths = {edge.target: 0.0 for edge in edges if edge.input}
    for edge in edges:
        for node in (edge.source, edge.target):
            if node in strengths:
                strengths[node] += abs(edge.score)
    return sorted(strengths, key=lambda head: -strengths[head])
