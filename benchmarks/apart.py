"""Run each contender in a process of its own, so that its peak memory is its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finished:
    answer: Any  # the JSON on its last line
    seconds: float
    gibibytes: float


def run_module(*arguments: object) -> Finished:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE)
    assert process.stdout is not None
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(map(str, arguments))} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return Finished(
        json.loads(printed.splitlines()[-1]), time.perf_counter() - start, usage.ru_maxrss * unit / 2**30
    )
