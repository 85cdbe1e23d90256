"""Rotary position embedding (Su et al. 2021), pairing dimension i with i + d_head / 2 as Llama does."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def rotate(
    q: Float[Tensor, "batch heads query d_head"],
    k: Float[Tensor, "batch kv_heads query d_head"],
    positions: Int[Tensor, "*batch query"],
    base: float,
) -> tuple[Tensor, Tensor]:
    """Turn each pair of dimensions by an angle proportional to the token's position."""
    d_head = q.shape[-1]
    # bfloat16 cannot tell position 256 from 257.
    wide = torch.promote_types(q.dtype, torch.float32)
    frequencies = 1.0 / base ** (torch.arange(0, d_head, 2, device=q.device, dtype=wide) / d_head)
    angles = positions[..., None, :, None].to(wide) * frequencies
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    return (
        torch.addcmul(q * cos, q.roll(d_head // 2, -1), sin),
        torch.addcmul(k * cos, k.roll(d_head // 2, -1), sin),
    )
