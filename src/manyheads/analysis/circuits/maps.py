"""Each head's QK and OV maps, with the norms folded in and never multiplied out (Elhage et al. 2021)."""

from dataclasses import dataclass
from functools import cache, partial

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.folding import folded_weights
from manyheads.models.weights.norms import Streams
from manyheads.models.weights.rotary import rotated

Factor = Float[Tensor, "heads d_head d_model"]


class Factored:
    """One map a head, `leftᵀ right`, from the residual stream to itself."""

    def __init__(self, left: Factor, right: Factor) -> None:
        self.left = left
        self.right = right
        self._left_root = cache(partial(gram_root, left))
        self._right_root = cache(partial(gram_root, right))

    def reading(self) -> Factor:
        """The map with its right side turned into `d_head` dimensions, which keeps the norm of any `x @ map`."""
        return self._right_root().to(self.left) @ self.left

    def writing(self) -> Factor:
        """The same for its left side, and the norm of any `map @ x`."""
        return self._left_root().to(self.right) @ self.right

    def spectrum(self) -> Float[Tensor, "heads d_head"]:
        return torch.linalg.svdvals(self._left_root() @ self._right_root().mT)


@dataclass(frozen=True)
class Maps:
    qk: Factored  # queries on the left
    ov: Factored  # the attended token on the left

    def of_heads(self, indices: list[int]) -> "Maps":
        return Maps(*(Factored(part.left[indices], part.right[indices]) for part in (self.qk, self.ov)))


def layer_maps(hooked: HookedModel, streams: Streams, layer: Layer, offset: int = 0) -> Maps:
    """`offset` is how far the key lies behind the query, which matters under RoPE."""
    weights = folded_weights(streams, layer)
    shared = list(layer.kv_of_head)
    queries = rotated(hooked, layer, weights.W_Q, offset)
    keys = rotated(hooked, layer, weights.W_K, 0)
    qk = queries.mT.contiguous(), keys.mT[shared]
    ov = weights.W_V.mT[shared], weights.W_O
    # Layers meet in composition, so those of a spread model come to one device.
    return Maps(*(Factored(left.to(hooked.device), right.to(hooked.device)) for left, right in (qk, ov)))


def gram_root(factor: Float[Tensor, "heads d_head n"]) -> Float[Tensor, "heads d_head d_head"]:
    """`R`, in float64 on the CPU, with `Rᵀ R = factor factorᵀ`. Unlike Cholesky's it exists for a dead head."""
    values, vectors = torch.linalg.eigh((factor @ factor.mT).cpu().double())
    return values.clamp(min=0).sqrt()[..., None] * vectors.mT
