"""The rotary position embedding. Dimension `i` turns together with the one half a rotary width further on."""

import torch
from torch import Tensor


def whole_rotation(rotation: tuple[Tensor, Tensor], kind: str | None) -> tuple[Tensor, Tensor]:
    """RoPE's cos and sin with a column for each rotating dimension, where a family gives one for each pair."""
    cos, sin = rotation
    return (torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)) if kind == "half" else (cos, sin)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on [batch, heads, position, d_head], in as many leading dimensions as `cos` covers."""
    rotary, plain = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = rotary.chunk(2, -1)
    rotated = (rotary * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)
    return torch.cat([rotated, plain], -1) if plain.shape[-1] else rotated


def turned(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """RoPE at `positions`, which are [batch, position], with one of `frequencies` for each pair of dimensions."""
    if not len(frequencies):
        return x
    angles = positions[..., None] * frequencies
    return rotate(x, *whole_rotation((angles.cos(), angles.sin()), "half"))
