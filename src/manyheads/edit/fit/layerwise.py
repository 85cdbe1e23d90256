"""Apply an edit from the first layer up, repairing each layer on what the edited layers below it give.

The intact model's pass stays one block ahead, so one copy of the weights serves as both teacher and student.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.compute.distributed import all_sum
from manyheads.compute.memory import return_freed_memory
from manyheads.edit.calibration.batches import Split
from manyheads.edit.fit.optimizer import RelativeAdam, restore, snapshot
from manyheads.edit.fit.ridge import Regression, correction
from manyheads.edit.fit.whitening import WHITENING_BATCHES, layer_whiteners
from manyheads.edit.journal import Journal, Tensors
from manyheads.models.batch import Batch
from manyheads.models.hooks.attention_call import AttentionCall, catching
from manyheads.models.hooks.replay import Replay, blocks_of
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import (
    HeadWeights,
    attention_parameters,
    bias_of,
    matrix_of,
    spec_of,
    write_weights,
)
from manyheads.progress import track

_SINK_GROWTH = 5  # times the size that a token's stream has in the intact model


@dataclass(frozen=True)
class Schedule:
    steps: int
    rates: tuple[float, ...]  # each is tried in turn, until one helps
    momentum: float
    whitened_gain: float | None  # None takes plain steps
    seed: int


@dataclass(frozen=True)
class LayerTarget:
    """What the intact layer did with one batch."""

    stream: Float[Tensor, "batch query d_model"]  # after the layer
    # Each token's error counts against its own size, or the first token's would take over. Padding has 0.
    weight: Float[Tensor, "batch query 1"]

    @classmethod
    def of(cls, call: AttentionCall, real: Tensor) -> "LayerTarget":
        stream = (_carried(call) + call.output).float()
        size = stream.norm(dim=-1, keepdim=True)
        return cls(stream, torch.where(real[..., None] & (size > 0), 1 / size, 0))

    def error(self, call: AttentionCall, output: Tensor) -> Float[Tensor, "batch query d_model"]:
        return (self.stream - _carried(call) - output) * self.weight

    def without_new_sinks(self, call: AttentionCall) -> "LayerTarget":
        """Leave out the tokens that the edited layers below have turned into attention sinks.

        Such a token's stream is hundreds of times too large. No layer can undo that, and trying ruins it for the rest.
        """
        carried = _carried(call)
        if not isinstance(carried, Tensor):
            return self
        growth = carried.float().norm(dim=-1, keepdim=True) * self.weight
        return LayerTarget(self.stream, torch.where(growth > _SINK_GROWTH, 0, self.weight))


Samples = Split[tuple[AttentionCall, LayerTarget]]


def _carried(call: AttentionCall) -> Tensor | int:
    # Behind a norm of its own, a layer cannot make up for the stream's earlier errors, so it aims at its own output.
    return 0 if spec_of(call.layer).out_norm else call.stream


def refit_output(layer: Layer, samples: Samples) -> None:
    """Refit `W_O` and its bias in closed form."""
    bias = bias_of(layer.out)
    if not layer.head_ids and bias is None:
        return
    regressions = Regression(), Regression()
    for regression, part in zip(regressions, (samples.held(), samples.checking), strict=True):
        for call, target in part:
            inputs = torch.nn.functional.pad(call.z.float(), (0, 0 if bias is None else 1), value=1)
            regression.add(
                (inputs * target.weight).flatten(0, 1), target.error(call, call.output).flatten(0, 1)
            )
        regression.gram, regression.cross = all_sum(regression.gram), all_sum(regression.cross)
    change = correction(*regressions).to(matrix_of(layer.out))
    if bias is not None:
        change, bias_change = change[:-1], change[-1]
        bias += bias_change
    matrix_of(layer.out).add_(change)


def descend(layer: Layer, samples: Samples, schedule: Schedule) -> None:
    """Gradient steps on Q, K, V and O, kept only if they help on the checking batches."""

    def loss(call: AttentionCall, target: LayerTarget) -> Tensor:
        return target.error(call, call.repeat()).square().sum()

    def check() -> float:
        return all_sum(sum(loss(*sample).item() for sample in samples.checking))

    parameters = attention_parameters(layer)
    before = check()
    start = snapshot(parameters)
    generator = torch.Generator().manual_seed(schedule.seed + layer.index)
    order = torch.randperm(len(samples.fitting), generator=generator).tolist()
    whiteners = {}
    if schedule.whitened_gain:
        calls = [sample[0] for sample in samples.fitting[:WHITENING_BATCHES] if sample]
        whiteners = layer_whiteners(layer, calls)
    for rate in schedule.rates:
        optimizer = RelativeAdam(
            parameters,
            rate,
            schedule.steps,
            momentum=schedule.momentum,
            whiteners=whiteners,
            whitened_gain=schedule.whitened_gain or 1,
        )
        with optimizer.learning(), torch.enable_grad():
            for step in range(schedule.steps):
                if sample := samples.fitting[order[step % len(order)]]:
                    loss(*sample).backward()
                optimizer.advance()
        if check() < before:
            break
        restore(parameters, start)


# A layer's weights after the edit and before any fitting; None leaves its shape as it is.
Reshape = Callable[[Layer], HeadWeights | None]


def reshape_layers(hooked: HookedModel, reshape: Reshape) -> None:
    for layer in hooked.layers:
        if (weights := reshape(layer)) is not None:
            write_weights(layer, weights)


def fit_layerwise(
    hooked: HookedModel,
    reshape: Reshape,
    batches: Split[Batch],
    schedule: Schedule | None,
    journal: Journal,
    stage: str,
) -> Split[Replay]:
    """Edit and repair every layer, with gradient steps if given a `schedule`. Returns the intact model's passes."""
    teacher = batches.map(partial(Replay, hooked))
    student: Split[Replay] | None = None  # until the first change, the teacher's passes serve for both

    def fit(layer: Layer, passes: Split[Replay], targets: Split[LayerTarget], edited: bool) -> Tensors:
        samples = passes.map(partial(_call_of, layer)).beside(targets)
        samples = samples.map(lambda sample: (sample[0], sample[1].without_new_sinks(sample[0])))
        refit_output(layer, samples)
        if schedule and edited and layer.head_ids:
            descend(layer, samples, schedule)
            if not schedule.whitened_gain:  # whitened steps leave a second refit little to gain
                for call, _ in (*samples.held(), *samples.checking):
                    call.repeat()
                refit_output(layer, samples)
        return snapshot(attention_parameters(layer))

    for block in track(blocks_of(hooked), "Fitting layers"):
        layers = [layer for layer in hooked.layers if layer.block is block]
        below = teacher
        return_freed_memory()
        teacher, targets = _advance(teacher, layers)
        for layer in layers:
            if (weights := reshape(layer)) is not None:
                write_weights(layer, weights)
                student = student or below
            if student is not None:
                fitted = partial(fit, layer, student, targets[layer], weights is not None)
                restore(attention_parameters(layer), journal.remember(f"{stage}-{layer.name}", fitted))
        if student is not None and block is not hooked.layers[-1].block:
            student = student.map(Replay.advanced)
    return teacher


def _call_of(layer: Layer, replay: Replay) -> AttentionCall:
    with catching(layer) as call:
        replay.run(until=layer.out)
    return call


def _advance(
    passes: Split[Replay], layers: Sequence[Layer]
) -> tuple[Split[Replay], dict[Layer, Split[LayerTarget]]]:
    def advance(replay: Replay) -> tuple[Replay, dict[Layer, LayerTarget]]:
        with ExitStack() as hooks:
            calls = [hooks.enter_context(catching(layer)) for layer in layers]
            advanced = replay.advanced()
        return advanced, {
            call.layer: LayerTarget.of(call, replay.batch.queries(call.layer)[1]) for call in calls
        }

    results = passes.map(advance)

    def targets(layer: Layer) -> Split[LayerTarget]:
        return results.map(lambda result: result[1][layer])

    return results.map(lambda result: result[0]), {layer: targets(layer) for layer in layers}
