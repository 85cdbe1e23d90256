"""Where this process stands among those that `accelerate launch`, `torchrun` or `mpirun` started."""

import os

# Each of torch's variables, with its name under MPICH and Intel MPI, Open MPI, and MVAPICH.
_MPI_NAMES = {
    "WORLD_SIZE": ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
    "RANK": ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK"),
    "LOCAL_WORLD_SIZE": ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    "LOCAL_RANK": ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
}


def process_count() -> int:
    return _number("WORLD_SIZE", 1)


def is_main_process() -> bool:
    return process_count() == 1 or _number("RANK", 0) == 0


def torch_environment() -> dict[str, str]:
    """The variables by which torch joins the processes. `torchrun` sets them all, and `mpirun` none."""
    environment = {"MASTER_PORT": "29500"}
    if _number("LOCAL_WORLD_SIZE", 0) == process_count():
        environment["MASTER_ADDR"] = "127.0.0.1"
    for name, aliases in _MPI_NAMES.items():
        for alias in aliases:
            if alias in os.environ:
                environment[name] = os.environ[alias]
    return {name: value for name, value in environment.items() if name not in os.environ}


def _number(name: str, default: int) -> int:
    values = (os.environ.get(alias, "") for alias in (name, *_MPI_NAMES[name]))
    return next((int(value) for value in values if value.isdecimal()), default)
