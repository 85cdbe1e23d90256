"""What `train` prints: a title, and a table of final scores."""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean, stdev

from manyheads.training.loop import Run

_HEADINGS = {"loss": "Loss", "accuracy": "Accuracy", "induction": "Induction", "in_context": "In-context"}


def training_title(task: str, layers: int, d_model: int, steps: int) -> str:
    depth = "1 layer" if layers == 1 else f"{layers} layers"
    return f"{task.capitalize()}: {depth} of width {d_model}, {steps:,} steps"


def shown_metrics(task: str) -> tuple[str, ...]:
    return ("loss", "accuracy") if task == "lookup" else ("loss", "induction", "in_context")


def training_table(task: str, runs: Sequence[Run]) -> tuple[list[str], list[list[str]]]:
    """A header and one row a shape, narrow enough for 80 columns."""
    header = ["Heads:KV", "d_head", "Params", *(_HEADINGS[metric] for metric in shown_metrics(task))]
    if task == "induction" or any(run.jump is not None for run in runs):
        header.append("Jump")
    rows = []
    for (heads, kv_heads), group in groupby(runs, lambda run: (run.heads, run.kv_heads)):
        seeds = list(group)
        row = [f"{heads}:{kv_heads}", str(seeds[0].d_head), f"{seeds[0].parameters:,}"]
        row += [_final_score(seeds, metric) for metric in shown_metrics(task)]
        if "Jump" in header:
            row.append(_jumps(seeds))
        rows.append(row)
    return header, rows


def _final_score(runs: list[Run], metric: str) -> str:
    values = [run.history[-1][metric] for run in runs]
    if len(runs) > 1 and metric in ("loss", "accuracy"):
        return f"{fmean(values):.3f} ±{stdev(values):.3f}"
    return f"{fmean(values):.3f}"


def _jumps(runs: list[Run]) -> str:
    steps = sorted(run.jump for run in runs if run.jump is not None)
    if not steps:
        return "none"
    span = str(steps[0]) if steps[0] == steps[-1] else f"{steps[0]}-{steps[-1]}"
    return span if len(steps) == len(runs) else f"{span} in {len(steps)} of {len(runs)}"
