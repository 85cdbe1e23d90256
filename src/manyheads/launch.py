"""Where this process stands among those that `accelerate launch`, `torchrun` or MPI started."""

import os


def process_count() -> int:
    return _first_set(("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"), 1)


def is_main_process() -> bool:
    return process_count() == 1 or not _first_set(("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"), 0)


def _first_set(names: tuple[str, ...], default: int) -> int:
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), default)
