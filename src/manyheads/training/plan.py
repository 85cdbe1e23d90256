"""Which models to train: `--shapes` read and checked before any work starts."""

import re
from collections.abc import Iterable

import torch

from manyheads.calculator.widths import divisors, head_width
from manyheads.errors import ManyheadsError
from manyheads.nn.transformer import Architecture
from manyheads.runtime.memory import require_memory
from manyheads.training.recipes import Recipe, TrainingData

Shapes = str | int | Iterable[str | int | tuple[int, int]]

_SHAPE = re.compile(r"([0-9]{1,9})(?::([0-9]{1,9}))?")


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
    match = _SHAPE.fullmatch(":".join(map(str, shape)) if isinstance(shape, tuple) else str(shape).strip())
    if match is None:
        raise ManyheadsError(f"{shape!r} is not a shape; write heads or heads:kv_heads, such as 1,4,4:1")
    return int(match[1]), int(match[2] or match[1])


def _check_shape(d_model: int, heads: int, kv_heads: int) -> None:
    head_width(d_model, heads, kv_heads, d_head=2)  # all but the heads' width
    if d_model % (2 * heads) == 0:
        return
    counts = [] if d_model % 2 else divisors(d_model // 2)
    nearest = [count for count in counts if count < heads][-1:] + [
        count for count in counts if count > heads
    ][:1]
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


def require_room(shapes: list[Architecture], seeds: int, batch: int) -> None:
    """Refuse a plan whose largest run, with all the finished models beside it, cannot fit in memory."""
    shape = max(shapes, key=lambda each: each.heads)
    weights = shape.d_model * (shape.layers * (4 * shape.d_model + 3 * shape.d_mlp) + 2 * shape.vocabulary)
    per_token = shape.layers * (16 * shape.d_model + 4 * shape.d_mlp) + 3 * shape.vocabulary
    # The model in training has gradients and Adam's two moments too.
    floats = weights * (4 + len(shapes) * seeds) + batch * shape.context * per_token
    remedy = "lower --d-model, --layers, --context or --seeds"
    require_memory(4 * floats, torch.device("cpu"), "this training", remedy)
