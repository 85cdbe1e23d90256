"""Refuse work that cannot fit before it starts, and hold no more memory than the work needs."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from manyheads.errors import ManyheadsError
from manyheads.units import format_bytes

_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(needed: int, device: torch.device, what: str, remedy: str) -> None:
    free = free_memory(device)
    if needed > free:
        raise ManyheadsError(
            f"{what} needs about {format_bytes(needed)} of memory, and {format_bytes(free)} is free on "
            f"{device}; {remedy}"
        )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process = psutil.Process()
    used = process.memory_info()
    bounds = [psutil.virtual_memory().available]
    # A container's or a batch job's limit may be far below the machine's memory.
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # the file says "max" where there is no limit
            bounds.append(int(path.read_text()) - used.rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        bounds.append(limit - used.vms)
    return max(0, min(bounds))


def return_freed_memory() -> None:
    """glibc keeps freed tensors of under 32 MiB for reuse, and between stages of other shapes they only pile up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
