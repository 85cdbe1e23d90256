"""Refuse work that cannot fit before it starts, and hold no more memory than the work needs."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from manyheads.errors import ManyheadsError
from manyheads.units import format_bytes

# For each version of Linux's control groups: the mount, the file with the limit, and the count of memory in use.
_CGROUP_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", "anon"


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
    bounds = [psutil.virtual_memory().available, *free_in_control_groups(Path("/"))]
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        bounds.append(limit - process.memory_info().vms)
    return max(0, min(bounds))


def free_in_control_groups(root: Path) -> Iterator[int]:
    """The bytes left in this process's group and in each group above it, as a container or a batch job sets them."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, in_use = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for folder in (root / mount / ancestor for ancestor in (group, *group.parents)):
            with suppress(OSError, ValueError):  # the file is absent or says "max" where there is no limit
                limit = int((folder / limit_file).read_text())
                yield limit - _group_statistics(folder).get(in_use, psutil.Process().memory_info().rss)


def _group_statistics(folder: Path) -> dict[str, int]:
    path = folder / "memory.stat"
    lines = path.read_text().splitlines() if path.exists() else []
    return {name: int(count) for name, count in map(str.split, lines)}


def return_freed_memory() -> None:
    """glibc keeps freed tensors of under 32 MiB for reuse, and between stages of other shapes they only pile up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
