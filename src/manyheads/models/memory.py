"""Refuse work that cannot fit, before it starts."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from manyheads.errors import ManyheadsError
from manyheads.shapes.amounts import format_bytes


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
    free = psutil.virtual_memory().available
    # A container's limit may be far below the machine's memory. The file says "max" where there is none.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free
