"""`manyheads.weights`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.api.capture import ByHead
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, hooked_model
from manyheads.models.layers import Layer
from manyheads.models.weights.views import read_weights, require_weights


@dataclass(frozen=True, eq=False)
class FactoredMatrix:
    """The product `left @ right`, which is never multiplied out unless you ask for `full()`."""

    left: Float[Tensor, "rows rank"]
    right: Float[Tensor, "rank columns"]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), self.right.shape[1]

    @property
    def T(self) -> "FactoredMatrix":
        return FactoredMatrix(self.right.T, self.left.T)

    def __matmul__(self, other: "Tensor | FactoredMatrix") -> "Tensor | FactoredMatrix":
        if isinstance(other, FactoredMatrix):
            return FactoredMatrix(self.left, self.right @ other.left @ other.right)
        return self.left @ (self.right @ other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return other @ self.left @ self.right

    def __repr__(self) -> str:
        return f"<FactoredMatrix {self.shape[0]} by {self.shape[1]}, of rank {len(self.right)} at most>"

    def full(self) -> Float[Tensor, "rows columns"]:
        return self.left @ self.right

    def singular_values(self) -> Float[Tensor, " rank"]:
        """Those that can differ from zero, from the largest down."""
        return torch.linalg.svdvals(torch.linalg.qr(self.left).R @ torch.linalg.qr(self.right.T).R.T)

    def eigenvalues(self) -> Tensor:
        """Those that can differ from zero, as complex numbers."""
        if self.shape[0] != self.shape[1]:
            raise ManyheadsError(f"a matrix of shape {self.shape} has no eigenvalues; use singular_values")
        return torch.linalg.eigvals(self.right @ self.left)

    def norm(self) -> float:
        """The Frobenius norm."""
        return self.singular_values().norm().item()


@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Float32 copies of one head's weights, with no norm folded in. A bias that the model lacks is zero."""

    id: str
    W_Q: Float[Tensor, "d_model d_head"]
    W_K: Float[Tensor, "d_model d_head"]
    W_V: Float[Tensor, "d_model d_head"]
    W_O: Float[Tensor, "d_head d_model"]
    b_Q: Float[Tensor, " d_head"]
    b_K: Float[Tensor, " d_head"]
    b_V: Float[Tensor, " d_head"]

    @property
    def QK(self) -> FactoredMatrix:
        """`W_Q W_Kᵀ`, with the query's token on the left and the key's on the right."""
        return FactoredMatrix(self.W_Q, self.W_K.T)

    @property
    def OV(self) -> FactoredMatrix:
        """`W_V W_O`, from the token that is attended to, to what the head writes."""
        return FactoredMatrix(self.W_V, self.W_O)

    def __repr__(self) -> str:
        return f"<weights of {self.id}: d_model {len(self.W_Q)}, d_head {len(self.W_O)}>"


class _Reader(Mapping[HeadId, Weights]):
    """Copies a head's weights when it is asked for, since all of them would double a model's attention in memory."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = {head: layer for layer in layers for head in layer.heads}

    def __getitem__(self, head: HeadId) -> Weights:
        layer = self._layers[head]
        kept = read_weights(layer).keeping([layer.heads.index(head)])
        zero = kept.W_O.new_zeros(layer.d_head)
        biases = [zero.clone() if bias is None else bias[0] for bias in (kept.b_Q, kept.b_K, kept.b_V)]
        return Weights(str(head), kept.W_Q[0], kept.W_K[0], kept.W_V[0], kept.W_O[0], *biases)

    def __iter__(self) -> Iterator[HeadId]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


def weights(
    model: ModelSource, *, revision: str | None = None, trust_remote_code: bool = False
) -> Mapping[str, Weights]:
    """Each head's weights by its id, whatever the family's layout: `weights(model)["L5H5"].W_Q`."""
    options = LoadOptions(trust_remote_code=trust_remote_code, revision=revision)
    hooked = hooked_model(model, None, options, needs_text=False)
    require_weights(hooked, "weights")
    return ByHead(_Reader(hooked.layers))
