"""Adam with a cosine schedule, whose step for each tensor is a share of that tensor's own size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from manyheads.edit.journal import Tensors

_WARM_UP = 0.05
_SMALLEST_SIZE = 0.01


class Descent:
    def __init__(self, parameters: Sequence[nn.Parameter], rate: float, steps: int) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.numel()]
        self.steps, self.step = steps, 0
        self._rates = torch.tensor(
            [
                rate * max(each.float().square().mean().sqrt().item(), _SMALLEST_SIZE)
                for each in self.parameters
            ]
        )
        groups = [{"params": [parameter]} for parameter in self.parameters]
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)

    @contextmanager
    def learning(self) -> Iterator[None]:
        try:
            for parameter in self.parameters:
                parameter.requires_grad_(True)
            yield
        finally:
            for parameter in self.parameters:
                parameter.requires_grad_(False).grad = None

    def advance(self) -> None:
        """Take one step along the gradients that the parameters hold."""
        progress = (self.step + 0.5) / self.steps
        schedule = min(1, progress / _WARM_UP) * (1 + math.cos(math.pi * progress)) / 2
        for group, rate in zip(self._adam.param_groups, self._rates.tolist(), strict=True):
            group["lr"] = rate * schedule
        self._adam.step()
        self._adam.zero_grad()
        self.step += 1

    def state(self) -> Tensors:
        tensors = {"step": torch.tensor(self.step)} | snapshot(self.parameters)
        for index, moments in self._adam.state_dict()["state"].items():
            tensors |= {f"adam.{index}.{name}": value for name, value in moments.items()}
        return tensors

    def load(self, tensors: Tensors) -> None:
        self.step = int(tensors["step"])
        restore(self.parameters, tensors)
        state: dict[int, Tensors] = {}
        for key, value in tensors.items():
            if key.startswith("adam."):
                _, index, name = key.split(".")
                state.setdefault(int(index), {})[name] = value
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})


def snapshot(parameters: Sequence[nn.Parameter]) -> Tensors:
    return {str(index): parameter.detach().clone() for index, parameter in enumerate(parameters)}


def restore(parameters: Sequence[nn.Parameter], tensors: Tensors) -> None:
    for index, parameter in enumerate(parameters):
        parameter.detach().copy_(tensors[str(index)])
