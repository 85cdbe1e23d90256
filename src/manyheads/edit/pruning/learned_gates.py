"""Learn which heads to drop, with a Hard-Concrete gate on each (Louizos et al. 2018; Voita et al. 2019)."""

import math

import torch
from torch import Tensor, nn

from manyheads.analysis.outputs import head_outputs
from manyheads.edit.fit.distillation import learn
from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.optimizer import RelativeAdam
from manyheads.evaluation.quality import recorded_outputs
from manyheads.heads import HeadId
from manyheads.models.hooks.replay import Replay
from manyheads.models.hooks.sites import add_hook
from manyheads.models.layers import Layer

_TEMPERATURE = 0.33
_LOW, _HIGH = -0.1, 1.1  # the interval that a gate is stretched to before it is clipped
_OPEN = 3.0  # the log-odds that every gate starts at
_RAMP = 0.5  # the share of the steps over which the wanted count falls to its goal
_MEAN_BATCHES = 4


def gated_order(fitter: Fitter, count: int) -> list[HeadId]:
    """All heads, from the most firmly shut gate to the most open, after training toward `count` shut ones.

    The L0 penalty only steers the expected count. Taking the first `count` lands on it exactly.
    """
    task, hooked = fitter.task, fitter.task.hooked
    batches = fitter.calibration.fitting
    steps = fitter.settings.gate_steps
    layers, heads = hooked.live_layers, hooked.heads
    log_odds = nn.Parameter(torch.full((len(heads),), _OPEN, device=hooked.device), requires_grad=False)
    means = head_outputs(hooked, batches[:_MEAN_BATCHES]).means
    teacher: dict[int, Replay] = {}

    def backward(step: int) -> None:
        index = step % len(batches)
        if index not in teacher:
            teacher[index] = Replay(hooked, batches[index]).completed()
        expected = recorded_outputs(teacher[index])
        noise = torch.rand(len(heads), generator=torch.Generator().manual_seed(fitter.seed * steps + step))
        with torch.enable_grad():
            drawn = ((noise.logit(1e-6).to(log_odds) + log_odds) / _TEMPERATURE).sigmoid()
            gates = (drawn * (_HIGH - _LOW) + _LOW).clamp(0, 1)
            by_layer = dict(zip(layers, gates.split([len(layer.head_ids) for layer in layers]), strict=True))

            def gate(layer: Layer, z: Tensor) -> Tensor:
                # A shut head gives its mean, which the repair will keep.
                return torch.lerp(means[layer].to(z), z, by_layer[layer][:, None].to(z))

            with add_hook(layers, "z", gate):
                divergence = task.distribution.divergence(expected, task.outputs(batches[index])).mean()
            open_share = (log_odds - _TEMPERATURE * math.log(-_LOW / _HIGH)).sigmoid().mean()
            wanted = 1 - count / len(heads) * min(1, (step + 1) / (_RAMP * steps))
            # The logarithm makes one strength of penalty serve models of any sensitivity.
            penalty = fitter.settings.gate_penalty * len(heads) ** 0.5 * (open_share - wanted).square()
            ((divergence + 0.01).log() + penalty).backward()

    with fitter.fast():
        optimizer = RelativeAdam([log_odds], fitter.settings.gate_rate, steps)
        learn(optimizer, backward, "Learning gates", fitter.journal, "gates")
    return [heads[index] for index in log_odds.argsort(stable=True).tolist()]
