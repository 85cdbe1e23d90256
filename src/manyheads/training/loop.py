"""Train one small transformer from scratch, and measure its heads as it learns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from manyheads.models.batch import UNSCORED
from manyheads.progress import track
from manyheads.training.llama import copy_into_llama, empty_llama
from manyheads.training.recipes import Recipe
from manyheads.training.tasks import Sequences, TrainingData
from manyheads.training.transformer import Architecture, SmallTransformer
from manyheads.training.watching import RoleWatcher, best_scores

Row = dict[str, Any]

_MEASUREMENTS = 30
_DECAY_SHARE = 0.2  # of the steps, over which the learning rate falls to 0
_END_SHARE = 8  # "early" and "late" are the first and the last eighth of a sequence
_FORMED = 0.5  # the induction score that marks the jump


@dataclass(frozen=True)
class Run:
    """One trained model, as a transformers Llama, with what was measured along the way.

    `jump` is the first measured step with an induction score of 0.5, and `in_context_jump` the first with half
    of the final in-context score. Both are None if no induction head formed.
    """

    heads: int
    kv_heads: int
    d_head: int
    parameters: int
    seed: int
    jump: int | None
    in_context_jump: int | None
    history: list[Row] = field(repr=False)
    model: Any = field(repr=False, compare=False)


def train_run(
    shape: Architecture, recipe: Recipe, training_data: TrainingData, seed: int, description: str
) -> Run:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = SmallTransformer(shape)
    # The roles are read from the model in the form in which it is saved, by the code that `inspect` uses.
    llama = empty_llama(shape)
    watcher = RoleWatcher(llama, training_data.tokenizer, seed=0)

    def measure(step: int) -> Row:
        copy_into_llama(model, llama)
        quality = _quality(model, training_data.held_out, recipe.batch)
        return {"step": step, **quality, **best_scores(watcher.scores())}

    optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min(1, (1 - done / recipe.steps) / _DECAY_SHARE)
    )
    measured = {recipe.steps * part // _MEASUREMENTS for part in range(1, _MEASUREMENTS + 1)}
    batches = training_data.batches(recipe.batch, seed)
    history = [measure(0)]
    for step in track(range(1, recipe.steps + 1), description):
        batch = next(batches)
        optimizer.zero_grad()
        logits = model(batch.ids).flatten(0, 1)
        functional.cross_entropy(logits, batch.targets.flatten(), ignore_index=UNSCORED).backward()
        optimizer.step()
        schedule.step()
        if step in measured:
            history.append(measure(step))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    d_head = shape.d_model // shape.heads
    return Run(shape.heads, shape.kv_heads, d_head, parameters, seed, *find_jumps(history), history, llama)


def find_jumps(history: Sequence[Row]) -> tuple[int | None, int | None]:
    jump = next((row["step"] for row in history if row["induction"] >= _FORMED), None)
    final = history[-1]["in_context"]
    if jump is None or final is None or final >= 0:
        return jump, None
    return jump, next(row["step"] for row in history if row["in_context"] <= final / 2)


@torch.no_grad()
def _quality(model: SmallTransformer, held_out: Sequences, batch: int) -> Row:
    logits = torch.cat([model(ids) for ids in held_out.ids.split(batch)])
    losses = functional.cross_entropy(
        logits.flatten(0, 1), held_out.targets.flatten(), ignore_index=UNSCORED, reduction="none"
    ).view_as(held_out.targets)
    hits = (logits.argmax(-1) == held_out.targets).float()
    scored = held_out.targets != UNSCORED
    end = losses.shape[1] // _END_SHARE
    return {
        "loss": losses[scored].mean().item(),
        "accuracy": hits[scored].mean().item(),
        "in_context": (losses[:, -end:].mean() - losses[:, :end].mean()).item() if scored.all() else None,
    }
