"""Fit one edited layer so that the residual stream after it returns to the intact model's."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.edit.descent import Descent, restore, snapshot
from manyheads.edit.ridge import Regression, correction
from manyheads.edit.rounds import Rounds
from manyheads.models.attention_call import AttentionCall
from manyheads.models.layers import Layer
from manyheads.models.team import summed
from manyheads.models.weights import attention_parameters, bias_of, matrix_of, site_of

_MOMENTUM = 0.6  # the usual 0.9 overshoots in so few steps
_MOST_PASSES = 4  # over the text; more would learn it by heart


@dataclass(frozen=True)
class Pace:
    steps: int
    rates: tuple[float, ...]  # each is tried in turn, until one helps


@dataclass(frozen=True)
class Aim:
    """What the intact layer did with one batch."""

    stream: Float[Tensor, "batch query d_model"]  # after the layer
    # Each token's error counts against its own size, or the first token's would take over. Padding has 0.
    weight: Float[Tensor, "batch query 1"]

    @classmethod
    def of(cls, call: AttentionCall, real: Tensor) -> "Aim":
        stream = (_carried(call) + call.output).float()
        size = stream.norm(dim=-1, keepdim=True)
        return cls(stream, torch.where(real[..., None] & (size > 0), 1 / size, 0))

    def error(self, call: AttentionCall, output: Tensor) -> Float[Tensor, "batch query d_model"]:
        return (self.stream - _carried(call) - output) * self.weight


Lessons = Rounds[tuple[AttentionCall, Aim]]


def _carried(call: AttentionCall) -> Tensor | int:
    # Behind a norm of its own, a layer cannot make up for the stream's earlier errors, so it aims at its own output.
    return 0 if site_of(call.layer).out_norm else call.stream


def refit_output(layer: Layer, lessons: Lessons) -> None:
    """Refit `W_O` and its bias in closed form."""
    bias = bias_of(layer.out)
    if not layer.numbers and bias is None:
        return
    regressions = Regression(), Regression()
    for regression, part in zip(regressions, (lessons.held, lessons.checking), strict=True):
        for call, aim in part:
            inputs = torch.nn.functional.pad(call.z.float(), (0, bias is not None), value=1)
            regression.add((inputs * aim.weight).flatten(0, 1), aim.error(call, call.output).flatten(0, 1))
        regression.gram, regression.cross = summed(regression.gram), summed(regression.cross)
    change = correction(*regressions).to(matrix_of(layer.out))
    if bias is not None:
        change, bias_change = change[:-1], change[-1]
        bias += bias_change
    matrix_of(layer.out).add_(change)


def descend(layer: Layer, lessons: Lessons, pace: Pace, seed: int) -> None:
    """Gradient steps on Q, K, V and O, kept only if they help on the checking batches."""

    def loss(call: AttentionCall, aim: Aim) -> Tensor:
        return aim.error(call, call.repeat()).square().sum()

    def check() -> float:
        return summed(sum(loss(*lesson).item() for lesson in lessons.checking))

    parameters, steps = attention_parameters(layer), min(pace.steps, _MOST_PASSES * len(lessons.fitting))
    before, start = check(), snapshot(parameters)
    order = torch.randperm(len(lessons.fitting), generator=torch.Generator().manual_seed(seed)).tolist()
    for rate in pace.rates:
        descent = Descent(parameters, rate, steps, momentum=_MOMENTUM)
        with descent.learning(), torch.enable_grad():
            for step in range(steps):
                if lesson := lessons.fitting[order[step % len(order)]]:
                    loss(*lesson).backward()
                descent.advance()
        if check() < before:
            break
        restore(parameters, start)
    for call, _ in (*lessons.held, *lessons.checking):
        call.repeat()
