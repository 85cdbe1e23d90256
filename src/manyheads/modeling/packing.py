"""Round vectors of nearly normal numbers to a few bits each, and pack those into bytes.

A vector becomes one of `2^width` evenly spaced levels for each number, and one byte for its size. Tokens run along
the last axis, so that unpacking is a few long, contiguous operations.

A width is a sum of parts of 8, 4, 2 or 1 bits, so no number straddles two bytes. The parts follow each other, the
highest bits first, and the size comes last. Within a part of `n` bytes, number `i` is field `i // n` of byte `i % n`,
counted from the lowest bits. Vectors are filled up to a multiple of 8 numbers.
"""

from functools import cache
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

# For a standard normal number: the best distance between levels, and the mean square error that is left (Max 1960).
STEP = {1: 1.596, 2: 0.9957, 3: 0.586, 4: 0.3352, 5: 0.1881, 6: 0.1041, 8: 0.0308}
ERROR = {1: 0.3634, 2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.003495, 6: 0.00104, 8: 0.000088}

# The size byte is a logarithm. It reaches 40 times above and below one, in steps of 3%.
SIZES_PER_OCTAVE = 24
UNIT_SIZE = 128


def pack(vectors: Tensor, width: int) -> Tensor:
    """From float32 [..., d_head, tokens] to uint8 [..., bytes, tokens]."""
    codes, size = rounded_codes(vectors, width)
    codes = pad(codes.to(torch.uint8), (0, 0, 0, -vectors.shape[-2] % 8))
    packed = []
    for part, lowest_bit in parts(width):
        fields = codes if part == width else (codes >> lowest_bit) & (2**part - 1)
        fields = fields.unflatten(-2, (8 // part, -1)) << _shifts(part, codes.device)
        packed.append(fields.sum(-3, dtype=torch.uint8))
    return torch.cat([*packed, size.to(torch.uint8)], -2)


def unpack(packed: Tensor, width: int, d_head: int) -> tuple[Tensor, Tensor]:
    """The vectors, as float32 [..., d_head, tokens], and the variance of each one's errors, as [..., 1, tokens]."""
    codes = None
    start = 0
    for part, _ in parts(width):
        end = start + part * ceil(d_head / 8)
        fields = packed[..., None, start:end, :] >> _shifts(part, packed.device)
        fields = fields.bitwise_and_(2**part - 1).flatten(-3, -2)
        codes = fields if codes is None else fields.add_(codes, alpha=2**part)
        start = end
    assert codes is not None
    return restored(codes[..., :d_head, :].float(), packed[..., -1:, :].float(), width)


def rounded_codes(vectors: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each number's level, from 0 up, and each vector's size byte. Both are still floats."""
    energy = vectors.square().sum(-2, keepdim=True)
    step = STEP[width] * _size(_size_byte((energy / vectors.shape[-2]).sqrt()))
    codes = (vectors / step).add_(2 ** (width - 1)).floor_().clamp_(0, 2**width - 1)
    # With this size, the rounded vector reaches as far along the true one as that does. Least squares would fall
    # short, and the shortfall adds up over all the tokens that a head reads.
    overlap = ((codes - _middle(width)) * vectors).sum(-2, keepdim=True)
    return codes, _size_byte(energy / (STEP[width] * overlap).clamp(min=1e-30))


def restored(codes: Tensor, size_byte: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The inverse of `rounded_codes`, in the place of `codes`, with the variance of the errors."""
    size = _size(size_byte)
    variance = ERROR[width] * (1 - ERROR[width]) * size.square()
    return codes.sub_(_middle(width)).mul_(STEP[width] * size), variance


def parts(width: int) -> list[tuple[int, int]]:
    """The bits in each part of a width, and how many lower bits follow it."""
    return [(part, width % part) for part in (8, 4, 2, 1) if width & part]


def _middle(width: int) -> float:
    return (2**width - 1) / 2


def _size_byte(size: Tensor) -> Tensor:
    return size.log2().mul_(SIZES_PER_OCTAVE).round_().add_(UNIT_SIZE).clamp_(0, 255)


def _size(byte: Tensor) -> Tensor:
    return (byte - UNIT_SIZE).div_(SIZES_PER_OCTAVE).exp2_()


@cache
def _shifts(part: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, part, dtype=torch.uint8, device=device)[:, None, None]
