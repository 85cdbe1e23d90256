"""Find the circuit behind a task, and measure its faithfulness on prompts that it was not chosen on."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from manyheads.analysis.tracing.edges import Edges, Graph, PairedRuns, Subgraph
from manyheads.analysis.tracing.task import Metric, PromptBatch, group_prompts
from manyheads.data.prompts import TokenizedPrompt
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.graph import Decoder
from manyheads.models.model import require_finite
from manyheads.progress import track
from manyheads.runtime.memory import require_memory

# The graph is scored again at these multiples of the wanted size, since an edge's score depends on the edges around it.
_STAGES = (8, 4, 2, 1.4, 1)
_FEWEST_TO_SPLIT = 4
_BATCH_BYTES = 2**30
_KEPT_RUNS_BYTES = 2**29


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


class Runs:
    """The paired runs of some prompts. They are kept if they are small, and otherwise made again for each pass."""

    def __init__(self, graph: Graph, prompts: Sequence[TokenizedPrompt], metric: Metric | None) -> None:
        hooked = graph.decoder.hooked
        self._decoder = graph.decoder
        vector_bytes = 4 * hooked.d_model
        # For each token, scoring holds a vector for each source, four for each target, and the MLPs' activations.
        token_bytes = vector_bytes * (len(graph.sources) + 4 * len(graph.targets) + 32 * len(hooked.layers))
        groups = group_prompts(hooked, prompts, changed_tokens=max(1, _BATCH_BYTES // token_bytes))
        self._tasks = [PromptBatch(hooked, [prompts[index] for index in group], metric) for group in groups]
        windows = [task.window([prompt.shared_prefix for prompt in task.prompts])[0] for task in self._tasks]
        require_memory(
            token_bytes * max(window.numel() for window in windows),
            hooked.device,
            "scoring the edges",
            "use prompts with fewer tokens after their first difference",
        )
        tokens = sum(task.batch.ids.numel() for task in self._tasks)
        self._keeps = 4 * vector_bytes * len(hooked.layers) * tokens <= _KEPT_RUNS_BYTES
        self._kept: dict[PromptBatch, PairedRuns] = {}
        self.prompts = len(prompts)

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[PairedRuns]:
        for task in self._tasks:
            runs = self._kept.get(task) or PairedRuns(self._decoder, task)
            if self._keeps:
                self._kept[task] = runs
            yield runs


def find_circuit(
    decoder: Decoder, prompts: Sequence[TokenizedPrompt], metric: Metric | None, size: int, seed: int
) -> FoundCircuit:
    graph = Graph(decoder)
    total = int(graph.all_edges.sum())
    chosen_on, measured_on = _split(prompts, seed)
    choosing = Runs(graph, [prompts[index] for index in chosen_on], metric)
    measuring = Runs(graph, [prompts[index] for index in measured_on], metric)

    edges = graph.all_edges
    scores = score_edges(graph, edges, choosing)
    larger = []
    for stage_size in (round(multiple * size) for multiple in _STAGES):
        if stage_size < edges.sum():
            larger.append(edges)
            edges = strongest(graph, edges, scores, stage_size)
            scores = score_edges(graph, edges, choosing)
    smaller = [strongest(graph, edges, scores, int(edges.sum()) // divisor) for divisor in (2, 4, 10, 30)]
    by_size = {int(kept.sum()): kept for kept in (torch.zeros_like(edges), *larger, *smaller, edges)}
    curve = faithfulness_curve(graph, [by_size[count] for count in sorted(by_size)], measuring)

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


def score_edges(graph: Graph, edges: Edges, runs: Runs) -> Tensor:
    """Each edge's mean score, in the model that has only these edges."""
    subgraph = Subgraph(graph, edges)
    scores = torch.zeros(edges.shape)
    for batch in track(runs, f"Scoring {int(edges.sum()):,} edges", total=len(runs)):
        scores += subgraph.score(batch)
    require_finite(scores, "gradients")
    return scores / runs.prompts


def strongest(graph: Graph, edges: Edges, scores: Tensor, size: int) -> Edges:
    """The `size` connected edges of the largest magnitude, or as near below that as can be connected.

    Edges that work against the answer count too. Without them the circuit would do better than the model.
    """
    order = scores.abs().masked_fill(~edges, -1).flatten().argsort(descending=True, stable=True)
    rank = order.argsort().view_as(edges)
    # The fewest of the strongest edges that leave enough connected ones.
    count = bisect_left(
        range(int(edges.sum())), size, key=lambda count: int(graph.connected(edges & (rank < count)).sum())
    )
    kept = graph.connected(edges & (rank < count))
    # The last of those may have connected several at once.
    for index in reversed(order[kept.flatten()[order]].tolist()):
        if kept.sum() <= size:
            return kept
        without = kept.clone()
        without.view(-1)[index] = False
        without = graph.connected(without)
        if without.sum() >= size:
            kept = without
    return kept if kept.sum() <= size else graph.connected(edges & (rank < count - 1))


def faithfulness_curve(graph: Graph, circuits: Sequence[Edges], runs: Runs) -> list[CurvePoint]:
    """The share of the gap between the corrupted and the clean metric that each circuit restores when it is run."""
    pairs = [(batch.clean_values, batch.corrupt_values) for batch in runs]
    clean, corrupt = (torch.cat(values).cpu().double() for values in zip(*pairs, strict=True))
    gap = clean - corrupt
    if gap.mean().abs() <= 1e-6 * clean.abs().mean():
        raise ManyheadsError(
            "the corrupted prompts leave the metric as it was, so there is no circuit to find; "
            "corrupt the words that decide the answer"
        )
    curve = []
    for edges in track(circuits, "Running circuits"):
        subgraph = Subgraph(graph, edges)
        restored = torch.cat([subgraph.run(batch) for batch in runs]).cpu().double() - corrupt
        require_finite(restored, "outputs")
        ratio = restored.mean() / gap.mean()
        error = None
        if len(gap) > 1:
            error = ((restored - ratio * gap).std() / gap.mean().abs()).item() / len(gap) ** 0.5
        curve.append(CurvePoint(int(edges.sum()), ratio.item(), error))
    return curve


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
