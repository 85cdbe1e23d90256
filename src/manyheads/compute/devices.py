"""Which device and dtype to compute in."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate import dispatch_model

from manyheads.compute.distributed import local_device, world_size
from manyheads.compute.memory import free_memory
from manyheads.errors import ManyheadsError

_DTYPES = {
    torch.float64: ("fp64", "float64"),
    torch.float32: ("fp32", "float32"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float16: ("fp16", "float16"),
}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return (
            local_device()
            or torch.accelerator.current_accelerator(check_available=True)
            or torch.device("cpu")
        )
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ManyheadsError(
            f"the device {name!r} is not available here; use auto, cpu, cuda, cuda:N or mps"
        ) from error
    return torch.device(name)


def choose_dtype(
    name: str | torch.dtype, device: torch.device, stored: torch.dtype, *, full_precision: bool = False
) -> torch.dtype:
    if name == "stored":  # for work that only copies the weights
        return stored
    if name == "auto":
        # Most CPUs multiply half-precision matrices hundreds of times more slowly.
        upcast = full_precision or device.type == "cpu"
        return torch.float32 if upcast and stored != torch.float64 else stored
    for dtype, names in _DTYPES.items():
        if str(name).lower().removeprefix("torch.") in names:
            return dtype
    raise ManyheadsError(f"cannot compute in the dtype {name!r}; use auto, fp32, bf16 or fp16")


def free_memory_by_device(device: torch.device) -> dict[int, int]:
    """The free bytes of each accelerator that one model may take. A launched process has only its own."""
    count = torch.accelerator.device_count() if device.type == "cuda" and world_size() == 1 else 0
    return {index: free_memory(torch.device(device.type, index)) for index in range(count)}


def should_spread(size: int, free: Sequence[int]) -> bool:
    """Gradients and activations need room too, so weights that take over half of the first device are spread."""
    return len(free) > 1 and free[0] / 2 < size <= sum(free)


def is_quantised(model: Any) -> bool:
    return getattr(model.config, "quantization_config", None) is not None or any(
        not parameter.is_floating_point() or parameter.dtype.itemsize < 2 for parameter in model.parameters()
    )


def is_spread(model: Any) -> bool:
    return len({parameter.device for parameter in model.parameters()}) > 1


def spread_like(model: Any, original: Any) -> None:
    """Give `model`, whose weights lie where `original`'s do, the same hooks."""
    if is_spread(model) and (device_map := getattr(original, "hf_device_map", None)):
        # Accelerate takes a CPU in the map for mere storage, unless it is named as the main device.
        on_cpu = any(parameter.is_cpu for parameter in model.parameters())
        dispatch_model(model, device_map, main_device="cpu" if on_cpu else None, force_hooks=True)
