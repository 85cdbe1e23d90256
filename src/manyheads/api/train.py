"""`manyheads.train` and its result."""

import json
from dataclasses import dataclass, field
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from manyheads.api.result import Result, paths_among
from manyheads.compute.isolation import isolated
from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Columns, read_records
from manyheads.files.writing.atomic import writing_folder
from manyheads.files.writing.outputs import check_outputs
from manyheads.report.plots.figures import png_of
from manyheads.report.plots.training import shape_name, training_plot
from manyheads.report.summaries.train import shown_metrics, training_table, training_title
from manyheads.report.tables import html_image, html_table
from manyheads.training.llama import save_checkpoint
from manyheads.training.loop import Run, train_run
from manyheads.training.recipes import (
    Shapes,
    architecture,
    choose_recipe,
    parse_seeds,
    parse_shapes,
    require_memory_for,
)
from manyheads.training.tasks import induction_data, lookup_data
from manyheads.training.text import text_data

HISTORY_FILE = "history.json"
PLOT_FILE = "training.png"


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
    notes: list[str] = field(default_factory=list)  # on how the data was read
    _inputs: list[object] = field(default_factory=list, repr=False, compare=False)

    def plot(self) -> Figure:
        """The training curves, with one colour a shape and one line a seed."""
        return training_plot(self._title(), self._fields()["runs"], shown_metrics(self.task))

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the history, the plot and the checkpoints: one run's in `folder` itself, several in subfolders."""
        check_outputs([folder], self._inputs)
        with writing_folder(Path(folder), overwrite=overwrite) as staging:
            (staging / HISTORY_FILE).write_text(json.dumps(self.to_dict(), indent=1) + "\n")
            (staging / PLOT_FILE).write_bytes(png_of(self.plot()))
            for run in self.runs:
                save_checkpoint(run.model, self.tokenizer, staging / self._folder_of(run))

    def _fields(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("task", "layers", "d_model", "context", "steps")}
        runs = [
            {"folder": self._folder_of(run)}
            | {name: value for name, value in vars(run).items() if name != "model"}
            for run in self.runs
        ]
        return {**settings, "runs": runs, "notes": self.notes}

    def _rows(self) -> list[dict[str, Any]]:
        """One for each measured step of each run."""
        return [
            {"heads": run.heads, "kv_heads": run.kv_heads, "seed": run.seed, **measurement}
            for run in self.runs
            for measurement in run.history
        ]

    def _repr_html_(self) -> str:
        header, rows = training_table(self.task, self.runs)
        return html_table(header, rows, self.notes) + html_image(png_of(self.plot()), "Training curves")

    def _folder_of(self, run: Run) -> str:
        return "." if len(self.runs) == 1 else f"heads{run.heads}-kv{run.kv_heads}-seed{run.seed}"

    def _title(self) -> str:
        return training_title(self.task, self.layers, self.d_model, self.steps)


def train(
    task: str = "induction",
    *,
    shapes: Shapes = 4,
    layers: int | None = None,
    d_model: int | None = None,
    steps: int | str | None = None,
    data: Any = None,
    column: str | None = None,
    encoding: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    seed: int = 0,
    seeds: int = 1,
) -> Training:
    """Train small transformers on the CPU, on the task `induction`, `lookup` or `text`.

    Each of `shapes` is a number of heads, or `heads:kv_heads`, and is trained `seeds` times, counting up from
    `seed`. `layers`, `d_model` and `steps` default to what suits the task. Only `text` takes `data`.
    """
    recipe = choose_recipe(task, layers=layers, d_model=d_model, steps=steps)
    head_counts = parse_shapes(shapes, recipe.d_model)
    run_seeds = parse_seeds(seed, seeds)
    _check_data_flags(task, data=data, column=column, encoding=encoding, tokens=tokens, context=context)

    notes: list[str] = []
    with isolated(), torch.enable_grad():
        if task == "text":
            records = read_records(data, Columns(column), encoding=encoding, notes=notes)
            dataset = text_data(records, recipe, context, tokens)
        else:
            dataset = induction_data() if task == "induction" else lookup_data()

        architectures = [architecture(recipe, dataset, *counts) for counts in head_counts]
        require_memory_for(architectures, len(run_seeds), recipe.batch)

        planned = list(product(architectures, run_seeds))
        runs = []
        for number, (shape, run_seed) in enumerate(planned, start=1):
            description = f"Run {number} of {len(planned)}: {shape_name(shape.heads, shape.kv_heads)}"
            runs.append(train_run(shape, recipe, dataset, run_seed, description))
    settings = (task, recipe.layers, recipe.d_model, dataset.context, recipe.steps)
    return Training(*settings, runs, dataset.tokenizer, notes, paths_among([data]))


def _check_data_flags(task: str, **flags: Any) -> None:
    given = [f"--{name}" for name, value in flags.items() if value is not None]
    if task == "text" and "--data" not in given:
        raise ManyheadsError("the task text needs your text; give it with --data FILE")
    if task != "text" and given:
        raise ManyheadsError(
            f"the task {task} makes its own data; leave out {' and '.join(given)}, or use --task text"
        )
