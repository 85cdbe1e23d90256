"""Round vectors of nearly normal numbers to a few bits each, and pack those into bytes.

A vector of width `b` becomes one of `2^b` evenly spaced levels for each number, and one byte for its size. A token's
vectors follow each other, each from the start of a byte, with number `i` in the bits from `b * i` on, lowest first.
Their size bytes come last. Tokens run along the last axis, so that unpacking is a few long, contiguous operations.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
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

_EVERY_BYTE = 0x01010101


@dataclass(frozen=True)
class Packing:
    """For some vectors of one length. Unpacked they are [batch, vectors, d_head, tokens], in float32."""

    # For each vector, as [vectors, 1, 1].
    step: Tensor
    middle: Tensor  # of its levels, which count from 0
    variance: Tensor  # of its errors, at a size of one
    # For each number of all vectors: the byte and the bit at which it starts, and its bits in that byte and the next.
    byte: Tensor
    bit: Tensor
    mask: Tensor
    next_mask: Tensor | None  # None if no number reaches into a second byte
    code_bytes: int

    def round(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Each number's level, and each vector's size byte. Both are still floats."""
        energy = vectors.square().sum(-2, keepdim=True)
        step = self.step * _size(_size_byte((energy / vectors.shape[-2]).sqrt()))
        levels = (vectors / step).add_(self.middle + 0.5).floor_().clamp_(min=0).minimum(2 * self.middle)
        # With this size, the rounded vector reaches as far along the true one as that does. Least squares would fall
        # short, and the shortfall adds up over all the tokens that a head reads.
        overlap = ((levels - self.middle) * vectors).sum(-2, keepdim=True)
        return levels, _size_byte(energy / (self.step * overlap).clamp(min=1e-30))

    def restore(self, levels: Tensor, size_byte: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors, in the place of `levels`, and the variance of each one's errors."""
        size = _size(size_byte)
        step = self.step * size
        return torch.addcmul(-self.middle * step, levels, step, out=levels), self.variance * size.square()

    def pack(self, vectors: Tensor) -> Tensor:
        """To uint8, as [batch, bytes, tokens]."""
        levels, size_byte = self.round(vectors)
        shifted = levels.flatten(1, 2).int() << self.bit
        packed = pad(size_byte[:, :, 0].int(), (0, 0, self.code_bytes, 0)).index_add_(
            1, self.byte, shifted & 255
        )
        if self.next_mask is not None:
            packed.index_add_(1, self.byte + 1, shifted >> 8)
        return packed.to(torch.uint8)

    def unpack(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        tokens = packed.shape[-1]
        # Four tokens at a time, since processors shift words much faster than bytes.
        words = pad(packed, (0, 4 - tokens % 4)).contiguous().view(torch.int32)
        levels = words.index_select(1, self.byte).bitwise_right_shift_(self.bit).bitwise_and_(self.mask)
        if self.next_mask is not None:
            rest = words.index_select(1, self.byte + 1).bitwise_and_(self.next_mask)
            levels |= rest.bitwise_left_shift_(8 - self.bit)
        levels = levels.view(torch.uint8)[..., :tokens].float().unflatten(1, (len(self.step), -1))
        return self.restore(levels, packed[:, self.code_bytes :, None].float())


@cache
def packing(widths: tuple[int, ...], d_head: int, device: torch.device) -> Packing:
    """For one vector of each of these widths."""
    starts = [0, *accumulate(ceil(d_head * width / 8) for width in widths)]
    with torch.inference_mode(False), torch.device(device):
        constants = [[STEP[b], (2**b - 1) / 2, ERROR[b] * (1 - ERROR[b])] for b in widths]
        step, middle, variance = torch.tensor(constants, dtype=torch.float32).T[..., None, None]
        width = torch.tensor(widths)[:, None]
        first_bit = 8 * torch.tensor(starts[:-1])[:, None] + width * torch.arange(d_head)
        byte, bit = first_bit // 8, first_bit % 8
        in_two_bytes = (2**width - 1) << bit
        mask, next_mask = (in_two_bytes & 255) >> bit, in_two_bytes >> 8
        bit, mask, next_mask = (
            part.view(-1, 1).int() for part in (bit, mask * _EVERY_BYTE, next_mask * _EVERY_BYTE)
        )
    return Packing(
        step,
        middle,
        variance,
        byte.flatten(),
        bit,
        mask,
        next_mask if any(8 % b for b in widths) else None,
        starts[-1],
    )


def _size_byte(size: Tensor) -> Tensor:
    return size.log2().mul_(SIZES_PER_OCTAVE).round_().add_(UNIT_SIZE).clamp_(0, 255)


def _size(byte: Tensor) -> Tensor:
    return (byte - UNIT_SIZE).div_(SIZES_PER_OCTAVE).exp2_()
