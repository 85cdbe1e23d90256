"""Adam with a rate that rises, holds and falls, whose step for each tensor is a share of that tensor's own size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from manyheads.compute.distributed import sum_gradients
from manyheads.edit.fit.whitening import Whiteners
from manyheads.edit.journal import Tensors

_WARM_UP = 0.05  # of the steps
_COOL_DOWN = 0.6
_SMALLEST_SIZE = 0.01


class RelativeAdam:
    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        rate: float,
        steps: int,
        *,
        momentum: float = 0.9,
        clipped: bool = False,
        whiteners: Whiteners | None = None,
        whitened_gain: float = 1.0,
    ) -> None:
        """A weight that has a whitener takes its steps in whitened inputs, at `whitened_gain` times the rate."""
        self.parameters = [parameter for parameter in parameters if parameter.numel()]
        self.steps = steps
        self.step = 0
        self._clipped = clipped
        self._whiteners = [(whiteners or {}).get(parameter) for parameter in self.parameters]
        # Half precision would round most steps away, so they add up in a float32 copy.
        self._exact = [each if each.itemsize > 2 else each.detach().float() for each in self.parameters]
        # What Adam moves: the weight itself, or one whitened step from zero.
        self._moved = []
        self._rates = []
        for exact, whitener in zip(self._exact, self._whiteners, strict=True):
            size = max(exact.square().mean().sqrt().item(), _SMALLEST_SIZE)
            self._moved.append(exact.new_zeros(exact.shape) if whitener else exact)
            self._rates.append(rate * size * (whitened_gain if whitener else 1))
        groups = [{"params": [moved]} for moved in self._moved]
        self._adam = torch.optim.Adam(groups, betas=(momentum, 0.95), eps=1e-12, fused=True)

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
        """Take one step along the gradients that the parameters hold, in all processes together."""
        sum_gradients(self.parameters)
        for parameter, exact in self._copies():
            if parameter.grad is not None:
                exact.grad = parameter.grad.float().nan_to_num_(0, 0, 0)
                parameter.grad = None
        for exact, moved, whitener in zip(self._exact, self._moved, self._whiteners, strict=True):
            if whitener and exact.grad is not None:
                moved.grad = whitener(exact.grad)
                exact.grad = None
        if self._clipped:
            nn.utils.clip_grad_norm_(self._moved, 1.0)
        progress = (self.step + 0.5) / self.steps
        schedule = min(1, progress / _WARM_UP, (1 - progress) / _COOL_DOWN)
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * schedule
        self._adam.step()
        self._adam.zero_grad()
        for exact, moved, whitener in zip(self._exact, self._moved, self._whiteners, strict=True):
            if whitener:
                exact.detach().add_(whitener(moved))
                moved.zero_()
        self._round()
        self.step += 1

    def state(self) -> Tensors:
        """Views, to be written out before the next step."""
        tensors = {"step": torch.tensor(self.step)}
        tensors |= {str(index): exact.detach() for index, exact in enumerate(self._exact)}
        for index, moments in self._adam.state_dict()["state"].items():
            tensors |= {f"adam.{index}.{name}": value for name, value in moments.items()}
        return tensors

    def load(self, tensors: Tensors) -> None:
        self.step = int(tensors["step"])
        restore(self._exact, tensors)
        self._round()
        state: dict[int, Tensors] = {}
        for key, value in tensors.items():
            if key.startswith("adam."):
                _, index, name = key.split(".")
                state.setdefault(int(index), {})[name] = value
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})

    def _copies(self) -> list[tuple[nn.Parameter, Tensor]]:
        return [pair for pair in zip(self.parameters, self._exact, strict=True) if pair[0] is not pair[1]]

    def _round(self) -> None:
        for parameter, exact in self._copies():
            parameter.detach().copy_(exact)


def snapshot(parameters: Sequence[Tensor]) -> Tensors:
    return {str(index): parameter.detach().clone() for index, parameter in enumerate(parameters)}


def restore(parameters: Sequence[Tensor], tensors: Tensors) -> None:
    for index, parameter in enumerate(parameters):
        parameter.detach().copy_(tensors[str(index)])
