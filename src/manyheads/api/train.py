"""`manyheads.train` and its result."""

import json
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from os import PathLike
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from manyheads.api.result import Result
from manyheads.errors import ManyheadsError
from manyheads.files.atomic import writing_folder
from manyheads.files.records import Columns, read_records
from manyheads.report.tables import html_image, html_table
from manyheads.report.training_plot import shape_name, training_plot
from manyheads.training import recipes
from manyheads.training.llama import save_checkpoint
from manyheads.training.loop import Run, train_run
from manyheads.training.plan import Shapes, architecture, parse_shapes, require_room
from manyheads.training.recipes import RECIPES, Recipe, TrainingData
from manyheads.training.text import byte_windows
from manyheads.units import parse_count

HISTORY_FILE, PLOT_FILE = "history.json", "training.png"
_SEEDS = 2**32
_SHORTEST_CONTEXT = 8
_HEADINGS = {"loss": "Loss", "accuracy": "Accuracy", "induction": "Induction", "in_context": "In-context"}


@dataclass(frozen=True)
class Training(Result):
    """One run for each shape and seed. All share `tokenizer`."""

    task: str
    layers: int
    d_model: int
    context: int
    steps: int
    runs: list[Run]
    tokenizer: Any = field(repr=False, compare=False)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the history, the plot and the checkpoints: one run's in `folder` itself, several in subfolders."""
        with writing_folder(Path(folder), overwrite=overwrite) as staging:
            (staging / HISTORY_FILE).write_text(json.dumps(self.to_dict(), indent=1) + "\n")
            (staging / PLOT_FILE).write_bytes(self._plot())
            for run in self.runs:
                save_checkpoint(run.model, self.tokenizer, staging / self._folder_of(run))

    def _fields(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("task", "layers", "d_model", "context", "steps")}
        runs = [
            {"folder": self._folder_of(run)}
            | {name: value for name, value in vars(run).items() if name != "model"}
            for run in self.runs
        ]
        return {**settings, "runs": runs}

    def _repr_html_(self) -> str:
        return html_table(*summary(self)) + html_image(self._plot(), "Training curves")

    def _folder_of(self, run: Run) -> str:
        return "." if len(self.runs) == 1 else f"heads{run.heads}-kv{run.kv_heads}-seed{run.seed}"

    def _plot(self) -> bytes:
        return training_plot(title(self), self._fields()["runs"], _measures(self.task))


def train(
    task: str = "induction",
    *,
    shapes: Shapes = 4,
    layers: int | None = None,
    d_model: int | None = None,
    steps: int | str | None = None,
    data: Any = None,
    column: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    seed: int = 0,
    seeds: int = 1,
) -> Training:
    """Train small transformers on the CPU, on the task `induction`, `lookup` or `text`.

    Each of `shapes` is a number of heads, or `heads:kv_heads`, and is trained `seeds` times, counting up from
    `seed`. `layers`, `d_model` and `steps` default to what suits the task. Only `text` takes `data`.
    """
    recipe = _recipe(task, layers=layers, d_model=d_model, steps=steps)
    head_counts, seeds = parse_shapes(shapes, recipe.d_model), parse_count(seeds, "--seeds")
    if not isinstance(seed, int) or not 0 <= seed < _SEEDS:
        raise ManyheadsError(f"--seed takes a whole number from 0 to {_SEEDS - 1}, not {seed!r}")
    # A caller's `no_grad` or `inference_mode` must not stop the training.
    with torch.inference_mode(False), torch.enable_grad():
        training_data = _material(task, recipe, data=data, column=column, tokens=tokens, context=context)
        planned = [architecture(recipe, training_data, *counts) for counts in head_counts]
        require_room(planned, seeds, recipe.batch)
        runs = []
        for number, (shape, run_seed) in enumerate(product(planned, range(seed, seed + seeds)), start=1):
            description = f"Run {number} of {len(planned) * seeds}: {shape_name(shape.heads, shape.kv_heads)}"
            runs.append(train_run(shape, recipe, training_data, run_seed, description))
    return Training(
        task,
        recipe.layers,
        recipe.d_model,
        training_data.context,
        recipe.steps,
        runs,
        training_data.tokenizer,
    )


def _recipe(task: str, **changes: int | str | None) -> Recipe:
    if task not in RECIPES:
        raise ManyheadsError(f"there is no task {task!r}; choose {', '.join(RECIPES)}")
    given: dict[str, Any] = {
        name: parse_count(value, f"--{name.replace('_', '-')}")
        for name, value in changes.items()
        if value is not None
    }
    return replace(RECIPES[task], **given)


def _material(task: str, recipe: Recipe, **text: Any) -> TrainingData:
    if task != "text":
        if given := [f"--{name}" for name, value in text.items() if value is not None]:
            raise ManyheadsError(
                f"the task {task} makes its own data; leave out {' and '.join(given)}, or use --task text"
            )
        return recipes.induction_material() if task == "induction" else recipes.lookup_material()
    if text["data"] is None:
        raise ManyheadsError("the task text needs your text; give it with --data FILE")
    context = recipes.TEXT_CONTEXT if text["context"] is None else parse_count(text["context"], "--context")
    if context < _SHORTEST_CONTEXT:
        raise ManyheadsError(f"--context must be at least {_SHORTEST_CONTEXT}, not {context}")
    budget = (
        recipe.steps * recipe.batch * context
        if text["tokens"] is None
        else parse_count(text["tokens"], "--tokens")
    )
    if budget < context:
        raise ManyheadsError(
            f"--tokens {budget} is less than one window of {context}; raise it, or lower --context"
        )
    records = read_records(text["data"], Columns(text["column"]))
    return recipes.text_material(*byte_windows(records, context, budget))


def title(training: Training) -> str:
    layers = f"{training.layers} layer{'s' * (training.layers > 1)}"
    return f"{training.task.capitalize()}: {layers} of width {training.d_model}, {training.steps:,} steps"


def summary(training: Training) -> tuple[list[str], list[list[str]]]:
    """A table of final scores with one row a shape, narrow enough for 80 columns."""
    measures = _measures(training.task)
    shows_jump = training.task == "induction" or any(run.jump is not None for run in training.runs)
    rows = []
    for (heads, kv_heads), group in groupby(training.runs, lambda run: (run.heads, run.kv_heads)):
        runs = list(group)
        row = [f"{heads}:{kv_heads}", str(runs[0].d_head), f"{runs[0].parameters:,}"]
        for measure in measures:
            values = [run.history[-1][measure] for run in runs]
            shows_spread = len(runs) > 1 and measure in ("loss", "accuracy")
            row.append(f"{fmean(values):.3f}" + (f" ±{stdev(values):.3f}" if shows_spread else ""))
        rows.append(row + [_jumps(runs)] * shows_jump)
    scores = [_HEADINGS[measure] for measure in measures]
    return ["Heads:KV", "d_head", "Params", *scores, *["Jump"] * shows_jump], rows


def _measures(task: str) -> tuple[str, ...]:
    return ("loss", "accuracy") if task == "lookup" else ("loss", "induction", "in_context")


def _jumps(runs: list[Run]) -> str:
    steps = sorted(run.jump for run in runs if run.jump is not None)
    if not steps:
        return "none"
    span = str(steps[0]) if steps[0] == steps[-1] else f"{steps[0]}-{steps[-1]}"
    return span if len(steps) == len(runs) else f"{span} in {len(steps)} of {len(runs)}"
