"""A model as a graph: running a set of its edges, and scoring them (EAP-IG, Hanna et al. 2024).

An edge runs from the output of the embedding, a head or an MLP to a later input: a head's q, k or v, an MLP, or the
logits. An edge that is left out carries its source's output from the corrupted prompt. So each input is the corrupted
run's stream, plus the changes of the sources that it keeps, and all inputs of a sublayer take one matrix product.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from manyheads.analysis.tracing.runs import PairedRuns
from manyheads.analysis.tracing.task import node_names
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.graph import Decoder
from manyheads.models.weights.views import HeadWeights, read_weights

Edges = Bool[Tensor, "targets sources"]
# From the final stream where the metric reads it, to numbers whose sum is differentiated.
Objective = Callable[[Tensor], Tensor]

# The gradient is averaged over this many points between the corrupted and the clean embeddings.
GRADIENT_STEPS = 5


@dataclass(frozen=True)
class EdgeScores:
    """Every edge's score in the whole model, and its magnitude, each summed over the prompts of a fold."""

    sums: Float[Tensor, "folds targets sources"]
    magnitudes: Float[Tensor, "folds targets sources"]


@dataclass(frozen=True)
class _Sublayer:
    block: int
    is_mlp: bool
    sources: range
    targets: range  # of an attention layer: every head's q, then every k, then every v


class Graph:
    """The nodes, in the order in which they run. A set of edges is a matrix of targets by sources."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.sources = ["embed"]
        self.targets: list[tuple[str, str | None]] = []
        self.sublayers: list[_Sublayer] = []
        reach = []  # for each target, how many sources come before it
        for index, block in enumerate(decoder.blocks):
            *heads, mlp = node_names(block.layer)
            before_block = len(self.sources)
            self._add(index, heads, ("q", "k", "v"))
            reach += [before_block] * (3 * len(heads))
            reach.append(before_block if block.parallel else len(self.sources))
            self._add(index, [mlp], (None,))
        self.targets.append(("logits", None))
        reach.append(len(self.sources))
        self.all_edges = torch.arange(len(self.sources)) < torch.tensor(reach)[:, None]
        # Scoring holds a vector for each source, four for each target, and the MLPs' activations.
        vectors = len(self.sources) + 4 * len(self.targets) + 32 * len(decoder.blocks)
        self.bytes_per_token = 4 * decoder.hooked.d_model * vectors
        # The node of each target but the logits.
        source_of = {name: index for index, name in enumerate(self.sources)}
        self.node_of_target = torch.tensor([source_of[name] for name, _ in self.targets[:-1]])

    def connected(self, edges: Edges) -> Edges:
        """Those of the edges that lie on a path from the embedding to the logits. No other can matter."""
        while True:
            is_fed = torch.zeros(len(self.sources), dtype=torch.bool)
            is_fed[0] = True
            is_fed[self.node_of_target[edges[:-1].any(1)]] = True
            is_read = torch.cat([edges.any(0)[self.node_of_target], torch.tensor([True])])
            remaining = edges & is_fed & is_read[:, None]
            if torch.equal(remaining, edges):
                return edges
            edges = remaining

    def strongest(self, strengths: Float[Tensor, "targets sources"], size: int) -> Edges:
        """The `size` strongest edges that are connected, or as near below that as can be."""
        order = (
            strengths.masked_fill(~self.all_edges, -torch.inf).flatten().argsort(descending=True, stable=True)
        )
        rank = torch.empty_like(order)
        rank[order] = torch.arange(len(order))

        def connected_among(count: int) -> Edges:
            return self.connected(self.all_edges & (rank.view_as(strengths) < count))

        # The fewest of the strongest edges that leave enough connected ones.
        count = bisect_left(
            range(int(self.all_edges.sum())), size, key=lambda count: int(connected_among(count).sum())
        )
        kept = connected_among(count)
        # The last of those may have connected several at once.
        for index in reversed(order[kept.flatten()[order]].tolist()):
            if kept.sum() <= size:
                return kept
            without = kept.clone()
            without.view(-1)[index] = False
            without = self.connected(without)
            if without.sum() >= size:
                kept = without
        return kept if kept.sum() <= size else connected_among(count - 1)

    def _add(self, block: int, nodes: list[str], inputs: tuple[str | None, ...]) -> None:
        sources = range(len(self.sources), len(self.sources) + len(nodes))
        targets = range(len(self.targets), len(self.targets) + len(nodes) * len(inputs))
        self.sublayers.append(_Sublayer(block, inputs == (None,), sources, targets))
        self.sources += nodes
        self.targets += [(node, name) for name in inputs for node in nodes]


@dataclass(frozen=True)
class _Step:
    """A sublayer's nodes that have edges. The slices count only such nodes."""

    block: int
    heads: list[int]
    weights: HeadWeights | None  # of those heads, or None for an MLP
    sources: slice
    targets: slice


class Subgraph:
    """The model with only these edges, which must be connected. A node without edges is never computed."""

    def __init__(self, graph: Graph, edges: Edges) -> None:
        self._decoder = graph.decoder
        self._all_edges = graph.all_edges
        self._sources = [0]
        self._targets: list[int] = []
        self._steps: list[_Step] = []
        is_read = edges.any(0).tolist()
        for sublayer in graph.sublayers:
            nodes = [index for index, source in enumerate(sublayer.sources) if is_read[source]]
            if not nodes:
                continue
            targets = (
                torch.tensor(sublayer.targets).view(-1, len(sublayer.sources))[:, nodes].flatten().tolist()
            )
            layer = self._decoder.blocks[sublayer.block].layer
            step = _Step(
                sublayer.block,
                nodes,
                None if sublayer.is_mlp else read_weights(layer).keeping(nodes),
                slice(len(self._sources), len(self._sources) + len(nodes)),
                slice(len(self._targets), len(self._targets) + len(targets)),
            )
            self._steps.append(step)
            self._sources += [sublayer.sources[node] for node in nodes]
            self._targets += targets
        self._targets.append(len(graph.targets) - 1)
        self.switch_to(edges)

    def switch_to(self, edges: Edges) -> None:
        """Run with these edges from now on. They may join only the nodes that it was made with."""
        self._gates = edges[self._targets][:, self._sources].to(self._decoder.hooked.device, torch.float32)

    def run(self, runs: PairedRuns) -> Float[Tensor, "reads d_model"]:
        """The final stream, where the metric reads it."""
        changes = self._new_buffer(len(self._sources), runs)
        return self._forward(runs, 1.0, changes, None)[runs.reads]

    def score(self, runs: PairedRuns) -> Float[Tensor, "prompts targets sources"]:
        """Each edge's score on each prompt: its source's change times the mean gradient at its target."""
        changes = self._new_buffer(len(self._sources), runs)
        gradients = self._new_buffer(len(self._targets), runs)
        total = torch.zeros_like(gradients)
        for step in range(GRADIENT_STEPS):
            self._fill_gradients(runs, runs.metric, (step + 0.5) / GRADIENT_STEPS, changes, gradients)
            total += gradients
        self._forward(runs, 1.0, changes, None)
        by_row = [self._products(*pair) for pair in zip(total.unbind(1), changes.unbind(1), strict=True)]
        return runs.task.by_prompt(torch.stack(by_row)) / GRADIENT_STEPS

    def gate_gradients(self, runs: PairedRuns, objective: Objective) -> Float[Tensor, "targets sources"]:
        """The objective's gradient at a gate on each edge, which is 1 on those that are on and 0 on the others."""
        changes = self._new_buffer(len(self._sources), runs)
        gradients = self._new_buffer(len(self._targets), runs)
        self._fill_gradients(runs, objective, 1.0, changes, gradients)
        return self._products(gradients, changes)

    def _products(self, gradients: Tensor, changes: Tensor) -> Tensor:
        products = torch.zeros(self._all_edges.shape)
        present = torch.tensor(self._targets)[:, None], torch.tensor(self._sources)
        products[present] = (gradients.flatten(1) @ changes.flatten(1).T).cpu()
        return products * self._all_edges

    def _forward(
        self, runs: PairedRuns, clean_share: float, changes: Tensor, tape: list[tuple[Tensor, Tensor]] | None
    ) -> Tensor:
        """Fill `changes` with each source's output less its corrupted output, and return the final stream.

        A `tape` receives each step's inputs and outputs, with the autograd graph between them.
        """
        changes[0] = clean_share * runs.embedding_change
        for step in self._steps:
            corrupt = runs.corrupt[step.block]
            stream = corrupt.mlp_input if step.weights is None else corrupt.stream
            inputs = self._received(step.targets, changes[: step.sources.start]).add_(stream)
            with torch.set_grad_enabled(tape is not None):
                outputs = self._step_changes(step, runs, inputs.requires_grad_(tape is not None))
            changes[step.sources] = outputs.detach()
            if tape is not None:
                tape.append((inputs, outputs))
        return self._received(slice(-1, None), changes)[0] + runs.corrupt_final_stream

    def _fill_gradients(
        self, runs: PairedRuns, objective: Objective, clean_share: float, changes: Tensor, gradients: Tensor
    ) -> None:
        """The objective's gradient at every target.

        Autograd runs within each step, and this loop between them, where it would copy every earlier output.
        """
        tape: list[tuple[Tensor, Tensor]] = []
        final_stream = self._forward(runs, clean_share, changes, tape).requires_grad_()
        with torch.enable_grad():
            total = objective(final_stream[runs.reads]).sum()
        if not total.requires_grad:
            raise ManyheadsError(
                "edges are scored by the metric's gradient; compute it from the logits in torch"
            )
        [gradients[-1]] = torch.autograd.grad(total, final_stream)
        for step in reversed(self._steps):
            inputs, outputs = tape.pop()
            later = slice(step.targets.stop, None)
            at_outputs = self._gates[later, step.sources].T @ gradients[later].flatten(1)
            [gradients[step.targets]] = torch.autograd.grad(outputs, inputs, at_outputs.view_as(outputs))

    def _received(self, targets: slice, changes: Tensor) -> Tensor:
        return (self._gates[targets, : len(changes)] @ changes.flatten(1)).unflatten(1, changes.shape[1:])

    def _step_changes(self, step: _Step, runs: PairedRuns, inputs: Tensor) -> Tensor:
        block, corrupt = self._decoder.blocks[step.block], runs.corrupt[step.block]
        context = runs.contexts[step.block]
        if step.weights is None or context is None:
            return block.mlp(inputs).float() - corrupt.mlp_output
        z = block.separate_heads(inputs.unflatten(0, (3, -1)), step.weights, context.of_heads(step.heads))
        return block.head_changes(z, step.heads, step.weights, corrupt)

    @staticmethod
    def _new_buffer(count: int, runs: PairedRuns) -> Tensor:
        return runs.embedding_change.new_empty(count, *runs.embedding_change.shape)
