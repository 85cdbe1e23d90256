"""Run each contender in a process of its own, so that its peak memory is its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Finished:
    answer: Any  # the JSON on its last line
    seconds: float
    gibibytes: float


def run_module(*arguments: object) -> Finished:
    return run_python(sys.executable, "-m", *arguments)


def run_python(python: str, *arguments: object) -> Finished:
    start = time.perf_counter()
    process = subprocess.Popen([python, *map(str, arguments)], stdout=subprocess.PIPE)
    assert process.stdout is not None
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(map(str, arguments))} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return Finished(
        json.loads(printed.splitlines()[-1]), time.perf_counter() - start, usage.ru_maxrss * unit / 2**30
    )


def run_edit(folder: Path, *command: object) -> Path:
    """Run a command that writes `folder`, unless that is there already, and print what it took."""
    if not folder.exists():
        run = run_module("manyheads", *command, "--output", folder, "--json")
        print(f"{command[0]}: {run.seconds:.0f} s, {run.gibibytes:.2f} GiB")
    return folder
