"""Find the circuit behind a task, and measure its faithfulness on prompts that it was not chosen on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from random import Random

import torch
from torch import Tensor

from manyheads.analysis.tracing.balancing import balanced_circuit
from manyheads.analysis.tracing.edges import Edges, EdgeScores, Graph, Subgraph
from manyheads.analysis.tracing.refining import refined_strengths
from manyheads.analysis.tracing.runs import Runs
from manyheads.analysis.tracing.task import Metric
from manyheads.compute.memory import require_memory
from manyheads.data.prompts import TokenizedPrompt
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.graph import Decoder
from manyheads.models.model import require_finite
from manyheads.progress import track

# The shares of all edges at which CMD takes the faithfulness (MIB, Mueller et al. 2025).
CMD_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_ROUND_SIZES = (5, 10, 20, 50, 100, 200, 500, 1000)  # of the circuit's parts, for a reader to look at
_FOLDS = 8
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
    cmd: float
    parts: dict[int, list[int]]  # by size, the smaller circuits on the curve, as indices into `edges`
    total_edges: int
    chosen_on: list[int]  # the prompts' indices
    measured_on: list[int]
    notes: list[str]


class CircuitSearch:
    """Making one splits the prompts and checks the memory, and runs nothing."""

    def __init__(
        self, decoder: Decoder, prompts: Sequence[TokenizedPrompt], metric: Metric | None, seed: int
    ) -> None:
        self._graph = Graph(decoder)
        self._seed = seed
        self.chosen_on, self.measured_on = _split(prompts, seed)
        self._choosing, self._measuring = halves = [
            Runs(decoder, [prompts[index] for index in half], metric, self._graph.bytes_per_token)
            for half in (self.chosen_on, self.measured_on)
        ]
        # The graph runs on a float32 copy of the attention's weights.
        copies = sum(
            4 * weight.numel() for layer in decoder.hooked.layers for weight in layer.attention.parameters()
        )
        kept = sum(half.kept_bytes for half in halves)
        self.working_bytes = copies + kept + max(half.working_bytes for half in halves)
        require_memory(
            self.working_bytes,
            decoder.hooked.device,
            "scoring the edges",
            "use shorter prompts, or ones with fewer tokens after their first difference",
        )

    def find(self, size: int) -> FoundCircuit:
        graph = self._graph
        total = int(graph.all_edges.sum())
        clean, corrupt = self._measuring.values
        if (clean - corrupt).mean().abs() <= 1e-6 * clean.abs().mean():
            raise ManyheadsError(
                "the corrupted prompts leave the metric as it was, so there is no circuit to find; "
                "corrupt the words that decide the answer"
            )

        by_fold = score_edges(graph, self._choosing)
        scores = by_fold.sums.sum(0) / self._choosing.prompts
        # Edges that work against the answer count too. Without them the circuit would do better than the model.
        strengths = scores.abs()
        if 0 < size < total:
            strengths = refined_strengths(graph, strengths, size, self._choosing, self._seed)
        kept = graph.strongest(strengths, size)
        count = int(kept.sum())
        listed = _listed(graph, kept, scores)

        cmd_sizes = [int(share * total) for share in CMD_SHARES]
        sizes = {0, count, *cmd_sizes, *(smaller for smaller in _ROUND_SIZES if smaller < count)}
        points, parts = {}, {}
        for wanted in track(sorted(sizes), "Running circuits"):
            if wanted <= count:
                edges = graph.strongest(strengths.masked_fill(~kept, -torch.inf), wanted)
                parts[int(edges.sum())] = [index for index, place in enumerate(listed) if edges[place]]
            else:
                edges = balanced_circuit(graph, by_fold, wanted, self._shortfall)
            points[wanted] = _faithfulness(graph, edges, self._measuring)

        distances = torch.tensor([abs(1 - points[wanted].faithfulness) for wanted in cmd_sizes])
        by_size = {point.edges: point for point in points.values()} | {count: points[count]}
        return FoundCircuit(
            edges=list(listed.values()),
            heads=_ranked_heads(list(listed.values())),
            measured=points[count],
            curve=[by_size[edges] for edges in sorted(by_size)],
            cmd=torch.trapezoid(distances, torch.tensor(CMD_SHARES)).item(),
            parts=parts,
            total_edges=total,
            chosen_on=self.chosen_on,
            measured_on=self.measured_on,
            notes=self._notes(count, min(size, total)),
        )

    def _shortfall(self, edges: Edges) -> float:
        clean, _ = self._choosing.values
        return (clean - _metric_of(self._graph, edges, self._choosing)).mean().item()

    def _notes(self, count: int, wanted: int) -> list[str]:
        notes = []
        if self.chosen_on == self.measured_on:
            notes.append(
                f"With fewer than {_FEWEST_TO_SPLIT} different prompts, faithfulness was measured on the prompts "
                "that the edges were chosen on, which flatters it."
            )
        if count < wanted:
            notes.append(
                f"Only {count:,} of the strongest edges join into paths from the embedding to the logits."
            )
        return notes


def score_edges(graph: Graph, runs: Runs) -> EdgeScores:
    whole = Subgraph(graph, graph.all_edges)
    sums, magnitudes = torch.zeros(2, min(_FOLDS, runs.prompts), *graph.all_edges.shape)
    folds = cycle(range(len(sums)))
    for batch in track(runs, "Scoring edges", total=len(runs)):
        for scores, fold in zip(whole.score(batch), folds, strict=False):
            sums[fold] += scores
            magnitudes[fold] += scores.abs()
    require_finite(sums, "gradients")
    return EdgeScores(sums, magnitudes)


def _metric_of(graph: Graph, edges: Edges, runs: Runs) -> Tensor:
    """On each prompt, when only these edges are run."""
    subgraph = Subgraph(graph, edges)
    values = torch.cat([batch.metric(subgraph.run(batch)) for batch in runs]).cpu().double()
    require_finite(values, "outputs")
    return values


def _faithfulness(graph: Graph, edges: Edges, runs: Runs) -> CurvePoint:
    """The share of the gap between the corrupted and the clean metric that the circuit restores when it is run."""
    clean, corrupt = runs.values
    restored = _metric_of(graph, edges, runs) - corrupt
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


def _listed(graph: Graph, edges: Edges, scores: Tensor) -> dict[tuple[int, int], Edge]:
    """Strongest first, each under its place in the matrix."""
    listed = {}
    for target, source in edges.nonzero().tolist():
        node, input_name = graph.targets[target]
        listed[target, source] = Edge(graph.sources[source], node, input_name, scores[target, source].item())
    return dict(sorted(listed.items(), key=lambda item: -abs(item[1].score)))


def _ranked_heads(edges: Sequence[Edge]) -> list[str]:
    """By the summed magnitudes of each head's edges, in and out."""
    strengths = {edge.target: 0.0 for edge in edges if edge.input}
    for edge in edges:
        for node in (edge.source, edge.target):
            if node in strengths:
                strengths[node] += abs(edge.score)
    return sorted(strengths, key=lambda head: -strengths[head])
