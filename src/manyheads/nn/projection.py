"""Project a single token on all cores. On AMD processors, torch reads the matrix for one row at half the speed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEWEST_WEIGHTS = 2**20  # a smaller matrix is not worth waking the other cores for
_SLICES = 32  # of a matrix, for the cores to share


def is_amd() -> bool:
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return capabilities.get("cpu_name", "").startswith("AMD")


def project(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`. The layer itself is always called, so that its hooks and adapters still apply."""
    if torch.compiler.is_compiling() or not _is_slow_alone(layer, x):
        return layer(x)
    with _SlicedLinear():
        return layer(x)


def _is_slow_alone(layer: nn.Module, x: Tensor) -> bool:
    if type(layer) is not nn.Linear or layer.in_features * layer.out_features < _FEWEST_WEIGHTS:
        return False
    one_token = x.numel() == x.shape[-1]
    in_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return one_token and in_float32 and x.is_cpu and is_amd()


class _SlicedLinear(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is nn.functional.linear and len(args) == 3 and _can_slice(args[0], args[1]):
            x, weight, bias = args
            slices = weight.unflatten(0, (_SLICES, -1))
            output = torch.bmm(x.reshape(1, 1, -1).expand(_SLICES, -1, -1), slices.mT)
            output = output.view(*x.shape[:-1], -1)
            return output if bias is None else output + bias
        return func(*args, **(kwargs or {}))


def _can_slice(x: Tensor, weight: Tensor) -> bool:
    # A quantised weight is a subclass, and a hook may have changed the input.
    return type(weight) is nn.Parameter and len(weight) % _SLICES == 0 and x.numel() == weight.shape[1]
