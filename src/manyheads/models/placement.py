"""Which device and dtype to compute in."""

import torch

from manyheads.errors import ManyheadsError
from manyheads.models.team import own_device

_DTYPES = {
    torch.float64: ("fp64", "float64"),
    torch.float32: ("fp32", "float32"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float16: ("fp16", "float16"),
}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return (
            own_device() or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        )
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ManyheadsError(
            f"the device {name!r} is not available here; use auto, cpu, cuda, cuda:N or mps"
        ) from error
    return torch.device(name)


def choose_dtype(name: str | torch.dtype, device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    if name == "auto":
        # Most CPUs multiply half-precision matrices hundreds of times more slowly.
        return torch.float32 if device.type == "cpu" and stored != torch.float64 else stored or torch.float32
    for dtype, names in _DTYPES.items():
        if str(name).lower().removeprefix("torch.") in names:
            return dtype
    raise ManyheadsError(f"cannot compute in the dtype {name!r}; use auto, fp32, bf16 or fp16")
