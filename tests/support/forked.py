"""Run a command in a process of its own, which can be killed or starved, without importing torch each time."""

import itertools
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import psutil
import torch

import manyheads
from manyheads.cli.app import run

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(
    [*(f"manyheads.api.{verb}" for verb in ("inspect", "prune")), "transformers.models.llama.modeling_llama"]
)


def forked(folder, *arguments, kill_at=None, largest_file=None, spare_memory=None):
    """The exit status and all that was printed. `kill_at` counts the moments at which a file reaches the disk."""
    with tempfile.NamedTemporaryFile() as printed:
        faults = kill_at, largest_file, spare_memory
        process = _server.Process(
            target=_child, args=(folder, list(map(str, arguments)), printed.name, *faults)
        )
        process.start()
        process.join()
        return process.exitcode, Path(printed.name).read_text()


def _child(folder, arguments, printed, kill_at, largest_file, spare_memory):
    torch.set_num_threads(1)
    moments, flush = itertools.count(1), os.fsync

    def flush_or_die(descriptor):
        if next(moments) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        flush(descriptor)

    os.fsync = flush_or_die
    getattr(manyheads, arguments[0])
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if spare_memory:
        cap = psutil.Process().memory_info().vms + spare_memory
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    with Path(printed).open("w", buffering=1) as sys.stdout, chdir(folder):
        sys.stderr = sys.stdout
        status = run(arguments)
        print(f"\n{next(moments) - 1} flushes")
    os._exit(status)
