"""What to train: each task's settings, and the user's changes to them, checked before any work starts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from manyheads.calculator.widths import divisors, head_width
from manyheads.compute.memory import require_memory
from manyheads.errors import ManyheadsError
from manyheads.training.tasks import TrainingData
from manyheads.training.transformer import Architecture
from manyheads.units import parse_count

Shapes = str | int | Iterable[str | int | tuple[int, int]]

_SHAPE = re.compile(r"([0-9]{1,9})(?::([0-9]{1,9}))?")
_LARGEST_SEED = 2**32 - 1


@dataclass(frozen=True)
class Recipe:
    layers: int
    d_model: int
    steps: int
    batch: int
    learning_rate: float
    mlp_ratio: int = 0
    rope_base: float | None = 10_000.0


RECIPES = {
    "induction": Recipe(layers=2, d_model=64, steps=600, batch=32, learning_rate=3e-3),
    # One layer, since two could retrieve one value each. No positions, since RoPE would spin the few
    # dimensions of a narrow head, and the task would measure that instead of the head's width.
    "lookup": Recipe(layers=1, d_model=32, steps=1000, batch=32, learning_rate=6e-3, rope_base=None),
    "text": Recipe(layers=2, d_model=64, steps=1000, batch=8, learning_rate=6e-3, mlp_ratio=2),
}


def choose_recipe(task: str, **changes: int | str | None) -> Recipe:
    """The task's recipe, with the user's counts in place of its own."""
    if task not in RECIPES:
        raise ManyheadsError(f"there is no task {task!r}; choose {', '.join(RECIPES)}")
    given: dict[str, Any] = {
        name: parse_count(value, f"--{name.replace('_', '-')}")
        for name, value in changes.items()
        if value is not None
    }
    return replace(RECIPES[task], **given)


def parse_seeds(seed: int, seeds: int) -> range:
    count = parse_count(seeds, "--seeds")
    if not isinstance(seed, int) or not 0 <= seed <= _LARGEST_SEED:
        raise ManyheadsError(f"--seed takes a whole number from 0 to {_LARGEST_SEED}, not {seed!r}")
    return range(seed, seed + count)


def parse_shapes(shapes: Shapes, d_model: int) -> list[tuple[int, int]]:
    """Each run's heads and KV heads, from `1,4,4:1` or a list. Repeats count once."""
    if isinstance(shapes, str):
        shapes = re.findall(r"[^\s,;]+", re.sub(r"\s*:\s*", ":", shapes))
    parsed = [_parse_shape(shape) for shape in (shapes if isinstance(shapes, Iterable) else [shapes])]
    if not parsed:
        raise ManyheadsError("--shapes is empty; list runs as heads or heads:kv_heads, such as 1,4,4:1")
    for heads, kv_heads in parsed:
        _check_shape(d_model, heads, kv_heads)
    return list(dict.fromkeys(parsed))


def _parse_shape(shape: object) -> tuple[int, int]:
    written = ":".join(map(str, shape)) if isinstance(shape, tuple) else str(shape)
    match = _SHAPE.fullmatch(written.strip())
    if match is None:
        raise ManyheadsError(f"{shape!r} is not a shape; write heads or heads:kv_heads, such as 1,4,4:1")
    return int(match[1]), int(match[2] or match[1])


def _check_shape(d_model: int, heads: int, kv_heads: int) -> None:
    head_width(d_model, heads, kv_heads, d_head=2)  # all but the heads' width
    if d_model % (2 * heads) == 0:
        return
    counts = [] if d_model % 2 else divisors(d_model // 2)
    fewer = [count for count in counts if count < heads]
    more = [count for count in counts if count > heads]
    nearest = fewer[-1:] + more[:1]
    below = d_model - d_model % (2 * heads)
    widths = " or ".join(str(width) for width in (below, below + 2 * heads) if width)
    raise ManyheadsError(
        f"{heads} heads do not divide d_model {d_model} into heads of an even width, which RoPE needs; use "
        + (f"{' or '.join(map(str, nearest))} heads, or " if nearest else "")
        + f"--d-model {widths}"
    )


def architecture(recipe: Recipe, training_data: TrainingData, heads: int, kv_heads: int) -> Architecture:
    return Architecture(
        vocabulary=len(training_data.tokenizer),
        context=training_data.context,
        layers=recipe.layers,
        d_model=recipe.d_model,
        heads=heads,
        kv_heads=kv_heads,
        d_mlp=recipe.mlp_ratio * recipe.d_model,
        rope_base=recipe.rope_base,
    )


def require_memory_for(shapes: list[Architecture], seeds: int, batch: int) -> None:
    """Refuse a plan whose largest run, with all the finished models beside it, cannot fit in memory."""
    shape = max(shapes, key=lambda shape: shape.heads)
    weights = shape.d_model * (shape.layers * (4 * shape.d_model + 3 * shape.d_mlp) + 2 * shape.vocabulary)
    per_token = shape.layers * (16 * shape.d_model + 4 * shape.d_mlp) + 3 * shape.vocabulary
    # The model in training has gradients and Adam's two moments too.
    floats = weights * (4 + len(shapes) * seeds) + batch * shape.context * per_token
    remedy = "lower --d-model, --layers, --context or --seeds"
    require_memory(4 * floats, torch.device("cpu"), "this training", remedy)
