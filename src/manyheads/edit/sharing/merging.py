"""The best single key or value for a group of KV heads. This is linear algebra alone: it knows no model.

A group's keys, stacked, are a vector `k`. One shared key `encode @ k` is cached, and `decode` turns it back into an
estimate of each head's own. `decode` costs nothing at run time: it is folded into `W_Q`, or for values into `W_O`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float, Inexact
from torch import Tensor

_DAMPING = 0.01


@dataclass(frozen=True)
class Merge:
    encode: Float[Tensor, "members d_shared d_head"]
    decode: Float[Tensor, "members d_head d_shared"]


class LowRank:
    """Keeps the directions of the stacked vector in which an error costs most.

    Leading axes are separate problems, and the numbers may be complex.
    """

    def __init__(
        self,
        moments: Inexact[Tensor, "*problems kv_heads d kv_heads d"],
        metric: Inexact[Tensor, "*problems kv_heads d d"],
    ) -> None:
        spectrum, basis = torch.linalg.eigh(metric)
        spectrum = spectrum.clamp(min=0) + _DAMPING * spectrum.mean(-1, keepdim=True) + 1e-30
        self._root, self._inverse_root = (
            (basis * spectrum[..., None, :] ** power) @ basis.mH for power in (0.5, -0.5)
        )
        self._whitened = torch.einsum("...aij,...ajbk,...bkl->...aibl", self._root, moments, self._root)

    def cost(self, group: Sequence[int]) -> float:
        """Half the eigenvalue mass that a merge discards."""
        return torch.linalg.eigvalsh(self._block(group))[..., : -self._root.shape[-1]].sum().item() / 2

    def factors(self, group: Sequence[int]) -> tuple[Tensor, Tensor]:
        """`encode` and `decode`, each as [*problems, members, d, d]."""
        width = self._root.shape[-1]
        directions = torch.linalg.eigh(self._block(group)).eigenvectors
        kept = directions[..., -width:].unflatten(-2, (len(group), width))
        members = list(group)
        return kept.mH @ self._root[..., members, :, :], self._inverse_root[..., members, :, :] @ kept

    def _block(self, group: Sequence[int]) -> Tensor:
        block = self._whitened[..., list(group), :, :, :][..., list(group), :]
        return rearrange(block, "... a i b j -> ... (a i) (b j)")


class Subspace:
    """Merges keys or values whose first `rotary` dimensions rotate under RoPE.

    A pair of rotating dimensions is one complex number, and only a complex factor for each frequency commutes with
    the rotation. Their mean rotates too, so it cannot be set aside as the other dimensions' can.
    """

    def __init__(
        self,
        moments: Float[Tensor, "padded padded"],
        metric: Float[Tensor, "kv_heads d_head d_head"],
        *,
        rotary: int = 0,
        centred: bool = True,
    ) -> None:
        kv_heads, self._d_head, _ = metric.shape
        moments, metric = moments.double(), metric.double()
        self._rotary = rotary
        mean = moments[-1, :-1].view(kv_heads, self._d_head)
        self.mean = mean if centred else torch.zeros_like(mean)
        second = moments[:-1, :-1].reshape(kv_heads, self._d_head, kv_heads, self._d_head)
        self._still = self._rotating = None
        if rotary < self._d_head:
            covariance = second - self.mean[:, :, None, None] * self.mean
            self._still = LowRank(covariance[:, rotary:, :, rotary:], metric[:, rotary:, rotary:])
        if rotary:
            x, y = slice(0, rotary // 2), slice(rotary // 2, rotary)

            def paired(left: slice, right: slice) -> Tensor:
                return torch.einsum("aibi->iab", second[:, left, :, right])

            complex_moments = torch.complex(paired(x, x) + paired(y, y), paired(y, x) - paired(x, y))
            power = metric.diagonal(dim1=1, dim2=2)
            weights = ((power[:, x] + power[:, y]) / 2).T.to(complex_moments)
            self._rotating = LowRank(complex_moments[:, :, None, :, None], weights[..., None, None])

    def cost(self, group: Sequence[int]) -> float:
        return sum(part.cost(group) for part in (self._still, self._rotating) if part)

    def merge(self, group: Sequence[int]) -> Merge:
        maps = torch.zeros(2, len(group), self._d_head, self._d_head, dtype=torch.float64)
        rotary = self._rotary
        if self._still:
            maps[:, :, rotary:, rotary:] = torch.stack(self._still.factors(group))
        if self._rotating:
            factors = torch.stack(self._rotating.factors(group))[..., 0, 0].mT
            real, imaginary = factors.real.diag_embed(), factors.imag.diag_embed()
            rows = torch.cat([real, -imaginary], -1), torch.cat([imaginary, real], -1)
            maps[:, :, :rotary, :rotary] = torch.cat(rows, -2)
        return Merge(*maps)


class Average:
    """One weighted mean that every head reads as it is, for keys that pass a norm or values that pass a gate.

    No map can be folded through either.
    """

    def __init__(
        self, moments: Float[Tensor, "padded padded"], metric: Float[Tensor, "kv_heads d_head d_head"]
    ) -> None:
        kv_heads, d_head, _ = metric.shape
        second = moments.double()[:-1, :-1].reshape(kv_heads, d_head, kv_heads, d_head)
        self.mean = torch.zeros(kv_heads, d_head)
        self._products = torch.einsum("aibi->iab", second)
        self._weights = metric.double().diagonal(dim1=1, dim2=2).T + 1e-30

    def cost(self, group: Sequence[int]) -> float:
        weights, products = self._weights[:, list(group)], self._products[:, list(group)][:, :, list(group)]
        explained = torch.einsum("ia,iab,ib->i", weights, products, weights) / weights.sum(1)
        return (torch.einsum("ia,iaa->", weights, products) - explained.sum()).item() / 2

    def merge(self, group: Sequence[int]) -> Merge:
        weights = self._weights[:, list(group)]
        shares = (weights / weights.sum(1, keepdim=True)).T
        return Merge(shares.diag_embed(), torch.ones_like(shares).diag_embed())


def plain_mean(members: int, d_head: int) -> Merge:
    """The textbook merge (Ainslie et al. 2023)."""
    identity = torch.eye(d_head, dtype=torch.float64).expand(members, d_head, d_head)
    return Merge(identity / members, identity)
