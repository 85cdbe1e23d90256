"""A small decoder built on the layer: RMSNorm before each block and an optional gated MLP, as in Llama."""

from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from manyheads.nn.attention import MultiHeadAttention

NORM_EPSILON = 1e-5
# At torch's default of 1, embeddings drown what the first heads write, and circuits form later.
_EMBEDDING_SIZE = 0.2


@dataclass(frozen=True)
class Architecture:
    """`d_mlp` 0 makes an attention-only model, and `rope_base` None a model without positions."""

    vocabulary: int
    context: int
    layers: int
    d_model: int
    heads: int
    kv_heads: int
    d_mlp: int
    rope_base: float | None


class GatedMLP(nn.Module):
    def __init__(self, d_model: int, d_mlp: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(d_model, NORM_EPSILON)
        self.gate = nn.Linear(d_model, d_mlp, bias=False)
        self.up = nn.Linear(d_model, d_mlp, bias=False)
        self.down = nn.Linear(d_mlp, d_model, bias=False)

    def forward(self, residual: Tensor) -> Tensor:
        x = self.norm(residual)
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(shape.d_model, NORM_EPSILON)
        self.attention = MultiHeadAttention(
            shape.d_model, shape.heads, shape.kv_heads, causal=True, rope_base=shape.rope_base
        )
        self.mlp = GatedMLP(shape.d_model, shape.d_mlp) if shape.d_mlp else None

    def forward(self, residual: Tensor) -> Tensor:
        residual = residual + self.attention(self.norm(residual))
        return residual if self.mlp is None else residual + self.mlp(residual)


class SmallTransformer(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.d_model)
        nn.init.normal_(self.embedding.weight, std=_EMBEDDING_SIZE)
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.norm = nn.RMSNorm(shape.d_model, NORM_EPSILON)
        self.unembedding = nn.Linear(shape.d_model, shape.vocabulary, bias=False)

    def forward(self, ids: Int[Tensor, "batch query"]) -> Float[Tensor, "batch query vocabulary"]:
        return self.unembedding(self.norm(self.blocks(self.embedding(ids))))
