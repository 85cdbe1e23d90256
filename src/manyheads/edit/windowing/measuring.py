"""Measure a model for `window`: the tables for rounding, and then the effects of every option on each document."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from manyheads.analysis.far_past.effects import Effects, measure_effects
from manyheads.data.probes.recall import RecallDocument
from manyheads.edit.fit.fitter import choose_precision
from manyheads.edit.journal import Tensors
from manyheads.edit.pipeline import Job
from manyheads.edit.settings import FitSettings
from manyheads.edit.windowing.allocation import allocate
from manyheads.edit.windowing.loss import LossModel
from manyheads.edit.windowing.options import Options
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.edit.windowing.tables import fit_tables
from manyheads.evaluation.task import Task
from manyheads.modeling.rounding import Rounding
from manyheads.models.batch import Example
from manyheads.models.layers import Layer
from manyheads.plan import Plan
from manyheads.progress import track

_PRECISION_SAMPLE = 256  # tokens

Kinds = Sequence[Sequence[RecallDocument]]


def measure_tables(job: Job, kinds: Kinds, context: int, settings: WindowSettings) -> dict[Layer, Rounding]:
    def fit() -> Tensors:
        tables = fit_tables(job.hooked, list(chain(*kinds)), context, settings)
        return {
            f"{layer.name}.{name}": table.clone()
            for layer in tables
            for name, table in vars(tables[layer]).items()
        }

    stored = job.journal.remember("tables", fit)
    names = Rounding.__annotations__
    return {
        layer: Rounding(*(stored[f"{layer.name}.{name}"].to(layer.device) for name in names))
        for layer in job.hooked.live_layers
    }


def measure_loss(
    job: Job,
    kinds: Kinds,
    options: Options,
    tables: dict[Layer, Rounding],
    target: float,
    settings: WindowSettings,
) -> LossModel:
    """With bits, few heads lose their reach, and the intact model reads every document. Without, the cache shrinks
    step by step to the share `target`, and each document is read under the windows that have been chosen so far."""
    hooked = job.hooked
    documents = [(kind, document) for kind, own in enumerate(kinds) for document in own]
    sample = Example(documents[0][1].ids[:_PRECISION_SAMPLE])
    precision = choose_precision(Task(hooked), [sample], 0, FitSettings())
    target = max(target, options.least_share())
    measured: list[list[Effects]] = [[] for _ in kinds]

    def loss() -> LossModel:
        return LossModel.of([Effects.joined(parts) for parts in measured if parts], options, settings)

    def measure(index: int) -> Tensors:
        plan = None
        if index and not options.has_bits:
            progress = min(1, index / (settings.shrinking_share * len(documents)))
            plan = options.plan(allocate(loss(), options, target**progress, settings))
        effects = measure_effects(
            hooked,
            documents[index][1],
            options.windows,
            settings.pricing,
            job.seed + index,
            roundings=tables,
            read_under=None if plan is None else _windows_of(plan, hooked.layers),
            precision=precision,
        )
        effects = _by_kv_head(effects, options.present)
        return vars(effects if plan is None else _without_windows(effects, plan, options.windows))

    for index, (kind, _) in enumerate(track(documents, "Measuring the far past")):
        measured[kind].append(Effects(**job.journal.remember(f"document-{index}", partial(measure, index))))
    return loss()


def _windows_of(plan: Plan, layers: Sequence[Layer]) -> dict[Layer, list[int | None]]:
    return {
        layer: [keep.window for keep in own.keeps] for layer, own in zip(layers, plan.layers, strict=True)
    }


def _by_kv_head(effects: Effects, plan: Plan) -> Effects:
    kv_of_head: list[int] = []
    count = 0
    for layer in plan.layers:
        kv_of_head += [count + kv_head for kv_head in layer.kv_of_head]
        count += layer.kv_heads
    on_text, on_answers = (
        by_head.new_zeros(len(by_head), count, *by_head.shape[2:]).index_add_(
            1, torch.tensor(kv_of_head), by_head
        )
        for by_head in (effects.on_text, effects.on_answers)
    )
    return replace(effects, on_text=on_text, on_answers=on_answers)


def _without_windows(effects: Effects, plan: Plan, windows: list[int]) -> Effects:
    """With the log-odds that the linear model gives to heads that drop nothing, from those measured under `plan`."""
    log_odds = effects.log_odds.clone()
    for kv_head, keep in enumerate(keep for layer in plan.layers for keep in layer.keeps):
        if keep.window:
            log_odds -= effects.on_answers[:, kv_head, windows.index(keep.window), 0]
    return replace(effects, log_odds=log_odds)
