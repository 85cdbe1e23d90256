"""The whole `inspect` command against one plain forward pass: `python -m benchmarks.inspection [MODEL]`."""

import sys
import tempfile
import time
from statistics import median

from benchmarks.apart import run_module


def forward_seconds(name: str) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids, seconds = torch.randint(1000, (4, 256)), []
    with torch.no_grad():
        for _ in range(4):
            start = time.perf_counter()
            model(ids)
            seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
    with tempfile.TemporaryDirectory() as folder:
        run = run_module("manyheads", "inspect", name, "--json", "-o", f"{folder}/report.html")
    forward = forward_seconds(name)
    print("| Forward pass over 4 x 256 tokens | `inspect` | Ratio | Peak memory |\n| --- | --- | --- | --- |")
    print(
        f"| {forward:.2f} s | {run.seconds:.1f} s | {run.seconds / forward:.1f} | {run.gibibytes:.2f} GiB |"
    )


if __name__ == "__main__":
    main()
