"""The time of the main jobs beside an earlier release's: `python -m benchmarks.release PYTHON [JOB ...] [--float32]`.

PYTHON is the interpreter of a venv that holds the other release. MANYHEADS_TEST_DATA names the folder of corpora.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.apart import run_python
from benchmarks.judging import CORPORA
from benchmarks.tasks import ioi

MODEL = "openai-community/gpt2"
JOBS = ("inspect", "trace", "prune", "share")
COMMAND = "import runpy; runpy.run_module('manyheads', run_name='__main__')"
# Every release asks torch this question before it multiplies in bfloat16.
WITHOUT_BFLOAT16 = "import torch; torch.cpu._is_avx512_bf16_supported = lambda: False; "


def flags_for(job: str, folder: Path) -> list[object]:
    if job == "inspect":
        return ["--output", folder / "report.html"]
    if job == "trace":
        prompts = folder / "prompts.jsonl"
        prompts.write_text("\n".join(map(json.dumps, ioi(24))), encoding="utf-8")
        return ["--prompts", prompts]
    size = "--remove=50%" if job == "prune" else "--kv-heads=3"
    return [size, "--data", CORPORA / "wikitext2/valid.txt", "--output", folder / "edited"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--float32", action="store_true", help="run as on a CPU without bfloat16")
    parser.add_argument("--folder", type=Path, help="keep what the jobs write")
    arguments = parser.parse_args()
    code = WITHOUT_BFLOAT16 + COMMAND if arguments.float32 else COMMAND
    print("| Job | The other release | This one | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for job in arguments.jobs:
            runs = []
            for name, python in (("other", arguments.python), ("this", sys.executable)):
                folder = (arguments.folder or Path(scratch)) / f"{job}-{name}"
                folder.mkdir(parents=True)
                runs.append(run_python(python, "-c", code, job, MODEL, *flags_for(job, folder), "--json"))
            cells = " | ".join(f"{run.seconds:.1f} s, {run.gibibytes:.2f} GiB" for run in runs)
            print(f"| `{job}` | {cells} | {runs[1].seconds / runs[0].seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
