"""The quantised caches that a user would pick instead, imitated as llama.cpp's `q8_0` and `q4_0` round.

Every key and value is rounded, in blocks of 32 numbers with a 16-bit scale each, after a Hadamard rotation.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.nn.functional import pad

from manyheads.modeling.rounding import mixing_matrix
from manyheads.models.hooks.sites import add_hook
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel

PEERS = {"8-bit cache (q8_0)": 8, "4-bit cache (q4_0)": 4}
_BLOCK = 32


def peer_share(bits: int) -> float:
    return (bits + 16 / _BLOCK) / 16


@contextmanager
def quantised_cache(hooked: HookedModel, bits: int) -> Iterator[None]:
    def rounded(_: Layer, vectors: Tensor) -> Tensor:
        size = vectors.shape[-1]
        rotation = mixing_matrix(size, vectors.device)
        blocks = pad(vectors.float() @ rotation, (0, -size % _BLOCK)).unflatten(-1, (-1, _BLOCK))
        largest = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
        # With 4 bits the largest number takes the one level that has no opposite.
        step = largest / (127 if bits == 8 else -8)
        levels = (blocks / step).nan_to_num_().round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        return ((levels * step).flatten(-2)[..., :size] @ rotation).to(vectors.dtype)

    with add_hook(hooked.live_layers, "k", rounded), add_hook(hooked.live_layers, "v", rounded):
        yield
