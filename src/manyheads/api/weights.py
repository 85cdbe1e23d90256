"""`manyheads.weights`."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.api.capture import ByName
from manyheads.errors import ManyheadsError
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, hooked_model
from manyheads.models.model import HookedModel
from manyheads.models.weights.folding import folded_weights
from manyheads.models.weights.norms import Streams
from manyheads.models.weights.rotary import Rope, rope_of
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

    def __add__(self, other: "FactoredMatrix") -> "FactoredMatrix":
        """The factors stand side by side, so the ranks add up."""
        if not isinstance(other, FactoredMatrix):
            return NotImplemented
        if other.shape != self.shape:
            raise ManyheadsError(f"matrices of the shapes {self.shape} and {other.shape} cannot be added")
        left = torch.cat([self.left, other.left.to(self.left)], 1)
        return FactoredMatrix(left, torch.cat([self.right, other.right.to(self.right)]))

    def __neg__(self) -> "FactoredMatrix":
        return FactoredMatrix(-self.left, self.right)

    def __sub__(self, other: "FactoredMatrix") -> "FactoredMatrix":
        return self + -other

    def __repr__(self) -> str:
        return f"<FactoredMatrix {self.shape[0]} by {self.shape[1]}, of rank {len(self.right)} at most>"

    def full(self) -> Float[Tensor, "rows columns"]:
        return self.left @ self.right

    def singular_values(self) -> Float[Tensor, " rank"]:
        """Those that can differ from zero, from the largest down."""
        return torch.linalg.svdvals(torch.linalg.qr(self.left).R @ torch.linalg.qr(self.right.T).R.T)

    def svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """`U`, `S` and `Vh`, as `torch.linalg.svd` has them: `U`'s columns are read, and `Vh`'s rows are written."""
        left, right = torch.linalg.qr(self.left), torch.linalg.qr(self.right.T)
        U, S, Vh = torch.linalg.svd(left.R @ right.R.T, full_matrices=False)
        return left.Q @ U, S, Vh @ right.Q.T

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
    """Float32 copies of one head's weights. A bias that the model lacks is zero."""

    id: str
    W_Q: Float[Tensor, "d_model d_head"]
    W_K: Float[Tensor, "d_model d_head"]
    W_V: Float[Tensor, "d_model d_head"]
    W_O: Float[Tensor, "d_head d_model"]
    b_Q: Float[Tensor, " d_head"]
    b_K: Float[Tensor, " d_head"]
    b_V: Float[Tensor, " d_head"]
    _rope: Rope | None = None

    @property
    def QK(self) -> FactoredMatrix:
        """`W_Q W_Kᵀ`, with the query's token on the left and the key's on the right."""
        return FactoredMatrix(self.W_Q, self.W_K.T)

    def qk(self, offset: int = 0) -> FactoredMatrix:
        """`QK` under RoPE, for a key that lies `offset` tokens behind the query. Without RoPE it is `QK`."""
        if self._rope is None:
            return self.QK
        # The key is turned too, since YaRN stretches both.
        queries = self._rope.turned(self.W_Q[None], operator.index(offset))
        return FactoredMatrix(queries[0], self._rope.turned(self.W_K[None], 0)[0].T)

    @property
    def OV(self) -> FactoredMatrix:
        """`W_V W_O`, from the token that is attended to, to what the head writes."""
        return FactoredMatrix(self.W_V, self.W_O)

    def __repr__(self) -> str:
        return f"<weights of {self.id}: d_model {len(self.W_Q)}, d_head {len(self.W_O)}>"


class _Reader(Mapping[str, Weights]):
    """Copies a head's weights when it is asked for, since all of them would double a model's attention in memory."""

    def __init__(self, hooked: HookedModel, *, folded: bool) -> None:
        self._hooked = hooked
        self._streams = Streams(hooked) if folded else None
        self._places = {
            str(head): (layer, index) for layer in hooked.layers for index, head in enumerate(layer.heads)
        }

    def __getitem__(self, head: str) -> Weights:
        layer, index = self._places[head]
        kept = (folded_weights(self._streams, layer) if self._streams else read_weights(layer)).keeping(
            [index]
        )
        zero = kept.W_O.new_zeros(layer.d_head)
        b_Q, b_K, b_V = (zero.clone() if bias is None else bias[0] for bias in (kept.b_Q, kept.b_K, kept.b_V))
        rope = rope_of(self._hooked, layer)
        return Weights(head, kept.W_Q[0], kept.W_K[0], kept.W_V[0], kept.W_O[0], b_Q, b_K, b_V, rope)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def weights(
    model: ModelSource, *, folded: bool = False, revision: str | None = None, trust_remote_code: bool = False
) -> Mapping[str, Weights]:
    """Each head's weights by its id, whatever the family's layout: `weights(model)["L5H5"].W_Q`.

    With `folded`, the scales, biases and centring of the norms around the attention are part of the weights.
    """
    options = LoadOptions(trust_remote_code=trust_remote_code, revision=revision)
    hooked = hooked_model(model, None, options, needs_text=False)
    require_weights(hooked, "weights")
    return ByName(_Reader(hooked, folded=folded))
