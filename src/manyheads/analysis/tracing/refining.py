"""Choose a circuit's edges for what they do together, by scoring them again and again inside the circuit.

One scoring judges each edge in the whole model. Cutting thousands of weak edges at once loses more than their scores
add up to, and changes what the others are worth. So, in the spirit of Edge Pruning (Bhaskar et al. 2024), each edge's
strength is learned. A step runs the strongest edges, and moves the strengths of all candidates, kept or not, along the
gradient at their gates (a straight-through estimate). The loss is the circuit's distance from the whole model, in
either direction, so a head that works against the answer is kept like any other.
"""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.analysis.tracing.edges import Edges, Graph, Subgraph
from manyheads.analysis.tracing.runs import PairedRuns, Runs
from manyheads.models.model import require_finite
from manyheads.progress import track

_CANDIDATES = 4  # for each edge that is kept
_STEPS = 24
_PROMPTS_PER_STEP = 12  # at least
# On the logarithm of a strength, falling to zero. In all, a strength can change about sevenfold.
_LEARNING_RATE = 0.16
_BETAS = (0.7, 0.95)  # short memories, since there are few steps


def refined_strengths(
    graph: Graph, strengths: Float[Tensor, "targets sources"], size: int, runs: Runs, seed: int
) -> Float[Tensor, "targets sources"]:
    """Strengths whose `size` strongest edges behave more like the whole model, or else the ones given."""
    candidates = graph.strongest(strengths, _CANDIDATES * size)
    subgraph = Subgraph(graph, candidates)
    distance = _Distance(runs)
    log_factors = torch.zeros_like(strengths)
    optimizer = torch.optim.Adam([log_factors], _LEARNING_RATE, _BETAS)
    batches = _endless(runs, Random(seed))

    def current() -> Tensor:
        # The other edges keep their order, below every candidate.
        return torch.where(candidates, strengths * log_factors.exp(), strengths / (strengths.max() + 1) - 1)

    for step in track(range(_STEPS), "Refining the circuit"):
        subgraph.switch_to(graph.strongest(current(), size))
        gradient = torch.zeros_like(strengths)
        prompts = 0
        while prompts < min(_PROMPTS_PER_STEP, runs.prompts):
            batch = next(batches)
            gradient += subgraph.gate_gradients(batch, partial(distance.of_stream, batch))
            prompts += len(batch.task.prompts)
        require_finite(gradient, "gradients")
        log_factors.grad = gradient * candidates * runs.prompts / prompts
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEPS)
        optimizer.step()

    def distance_of(tried: Tensor) -> float:
        return distance.of_circuit(graph, graph.strongest(tried, size))

    return min(strengths, current(), key=distance_of)


class _Distance:
    """The squared error of the metric plus the divergence of the predictions, each as a share of the corrupted run's.

    The metric alone could be matched by errors that cancel. The divergence asks for the model's own predictions.
    """

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        corrupted = sum(self._terms(batch, batch.corrupt_final_stream[batch.reads]) for batch in runs)
        self._scales = torch.as_tensor(corrupted).clamp(min=1e-12)

    def of_stream(self, batch: PairedRuns, final_stream: Tensor) -> Tensor:
        return (self._terms(batch, final_stream) / self._scales).sum()

    def of_circuit(self, graph: Graph, edges: Edges) -> float:
        subgraph = Subgraph(graph, edges)
        return sum(self.of_stream(batch, subgraph.run(batch)).item() for batch in self._runs)

    @staticmethod
    def _terms(batch: PairedRuns, final_stream: Tensor) -> Tensor:
        logits = batch.decoder.logits(final_stream)
        clean = batch.decoder.logits(batch.clean_final_stream[batch.reads]).log_softmax(-1)
        divergence = nn.functional.kl_div(logits.log_softmax(-1), clean, reduction="sum", log_target=True)
        values = batch.task.metric(logits if batch.task.columns is None else logits[:, batch.task.columns])
        return torch.stack([(values - batch.clean_values).square().sum(), divergence])


def _endless(runs: Runs, rng: Random) -> Iterator[PairedRuns]:
    while True:
        yield from (runs[index] for index in rng.sample(range(len(runs)), len(runs)))
