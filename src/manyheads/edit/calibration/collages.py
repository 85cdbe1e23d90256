"""New images made from the parts of old ones."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from manyheads.models.batch import Example


def collages(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """Each is one image with a rectangle of another on it, both turned and in other colours.

    A few photographs hold few colours and directions, and a fit on them alone forgets the others.
    """
    rng = random.Random(seed)
    made = []
    for _ in range(count):
        below, above = rng.choice(examples), rng.choice(examples)
        pixels = _varied(below, rng)
        rows, columns = (_stretch(size, rng) for size in pixels.shape[1:])
        pixels[:, rows, columns] = _varied(above, rng)[:, rows, columns]
        made.append(replace(below, media=pixels, label=None))
    return made


def _varied(example: Example, rng: random.Random) -> Tensor:
    assert example.media is not None
    channels, height, width = example.media.shape
    pixels = example.media[rng.sample(range(channels), channels)]
    pixels = pixels.rot90(rng.randrange(4) if height == width else 2 * rng.randrange(2), (1, 2))
    if rng.random() < 0.25:
        pixels = pixels.mean(0, keepdim=True).expand_as(pixels)
    tint = torch.tensor([rng.gauss(0, 0.15) for _ in range(channels)])[:, None, None]
    return rng.uniform(0.6, 1.2) * pixels + tint


def _stretch(size: int, rng: random.Random) -> slice:
    length = rng.randint(size // 4, 3 * size // 4)
    start = rng.randint(0, size - length)
    return slice(start, start + length)
