"""The shape of one attention layer: its projections, and what it caches."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil

from manyheads.heads import layer_name
from manyheads.plan import FIRST_TOKENS, LayerPlan

# A pruned decoder layer with no heads still counts the tokens, with one key and one value of width 1.
_PLACEHOLDER_VALUES = 2
LONGEST_CONTEXT = 2**31  # every window is full by then


@dataclass(frozen=True)
class Projection:
    """One matrix for each of `heads`, stored side by side. `heads` is None if all heads share one."""

    name: str
    heads: int | None
    inputs: int
    outputs: int

    @property
    def fused(self) -> tuple[int, int]:
        heads = 1 if self.heads is None else self.heads
        return (
            (heads * self.inputs, self.outputs) if self.name == "W_O" else (self.inputs, heads * self.outputs)
        )

    @property
    def parameters(self) -> int:
        rows, columns = self.fused
        return rows * columns


@dataclass(frozen=True)
class Latent:
    """Latent attention caches one low-rank vector and one RoPE key, which all heads read."""

    kv_rank: int
    q_rank: int | None
    d_rope: int
    # Sparse attention reads `top_k` keys, picked by a small indexer that caches keys of its own.
    top_k: int | None = None
    index_heads: int = 0
    d_index: int = 0
    expanded: bool = False  # the runtime caches each head's keys and values instead


@dataclass(frozen=True)
class AttentionLayer:
    stack: str
    index: int
    d_model: int
    heads: int
    kv_heads: int
    d_head: int
    d_value: int
    window: int | None = None
    keeps_cache: bool = True
    latent: Latent | None = None
    gate_width: int = 0
    reads_earlier_cache: bool = False
    values_from_keys: bool = False
    reuses_weights: bool = False
    plan: LayerPlan | None = None  # where its KV heads have windows of their own

    def following(self, plan: LayerPlan) -> "AttentionLayer":
        """The same layer after an edit."""
        edited = replace(
            self, heads=len(plan.heads), kv_heads=plan.kv_heads, d_head=plan.d_head, d_value=plan.d_head
        )
        return replace(edited, plan=plan) if plan.is_windowed else edited

    @property
    def name(self) -> str:
        return layer_name(self.stack, self.index)

    @property
    def cross(self) -> bool:
        return self.stack == "cross"

    @property
    def cached_values(self) -> int:
        """Values cached for each token: of the source in cross-attention, else of the sequence itself."""
        if not self.keeps_cache or self.reads_earlier_cache:
            return 0
        if not self.heads:
            return 0 if self.cross else _PLACEHOLDER_VALUES
        if self.latent and not self.latent.expanded:
            return self.latent.kv_rank + self.latent.d_rope + self.latent.d_index
        return self.kv_heads * (self.d_head + self.d_value)

    def cache_bytes(self, context: int, number_bytes: Fraction) -> int:
        """What one sequence holds after `context` tokens."""
        if self.plan:
            return self.plan.cache_bytes(context, float(number_bytes))
        return ceil(self.cached_values * number_bytes) * min(context, self.window or context)

    @property
    def kv_head_tokens(self) -> list[int | None]:
        """The most tokens that each KV head of a windowed layer holds in any form. None is the whole context."""
        return [
            keep.exact_tokens(LONGEST_CONTEXT, self.window) if keep.window and not keep.bits else self.window
            for keep in (self.plan.keeps if self.plan else ())
        ]

    @property
    def projections(self) -> list[Projection]:
        found = self._latent_projections(self.latent) if self.latent else self._qkv_projections()
        if self.gate_width:
            found.append(Projection("W_gate", self.heads, self.d_model, self.gate_width))
        return [*found, Projection("W_O", self.heads, self.d_value, self.d_model)]

    @property
    def fused_qkv(self) -> tuple[int, int] | None:
        """The shape of Q, K and V as one matrix, where all three read the same input."""
        parts = self._qkv_projections()
        if self.latent or self.cross or len(parts) < 3:
            return None
        return self.d_model, sum(part.fused[1] for part in parts)

    @property
    def parameters(self) -> int:
        """The values in the projection matrices. Biases and norms are left out."""
        return sum(projection.parameters for projection in self.projections)

    def flops(self, keys: int) -> int:
        """For one token that has `keys` tokens to attend to. A multiply-add is two."""
        # Cross-attention projects the source once, not for each new token.
        once = ("W_K", "W_V") if self.cross else ()
        products = sum(part.parameters for part in self.projections if part.name not in once)
        read = min(keys, self.window or keys)
        if self.latent:
            products += self.latent.index_heads * self.latent.d_index * read
            read = min(read, self.latent.top_k or read)
        scores = self.heads * read
        if self.plan:
            keeps = [self.plan.keeps[kv_head] for kv_head in self.plan.kv_of_head]
            dropping = [keep.window for keep in keeps if keep.window and not keep.bits]
            scores -= sum(max(0, read - FIRST_TOKENS - window) for window in dropping)
        return 2 * (products + scores * (self.d_head + self.d_value))

    def _qkv_projections(self) -> list[Projection]:
        query = Projection("W_Q", self.heads, self.d_model, self.d_head)
        key = Projection("W_K", self.kv_heads, self.d_model, self.d_head)
        value = Projection("W_V", self.kv_heads, self.d_model, self.d_value)
        if self.reads_earlier_cache:
            return [query]
        return [query, key] if self.values_from_keys else [query, key, value]

    def _latent_projections(self, latent: Latent) -> list[Projection]:
        d_query = latent.q_rank or self.d_model
        found = [Projection("W_Q_down", None, self.d_model, d_query)] if latent.q_rank else []
        found += [
            Projection("W_Q", self.heads, d_query, self.d_head),
            Projection("W_KV_down", None, self.d_model, latent.kv_rank + latent.d_rope),
            Projection("W_K", self.heads, latent.kv_rank, self.d_head - latent.d_rope),
            Projection("W_V", self.heads, latent.kv_rank, self.d_value),
        ]
        if latent.index_heads:
            found += [
                Projection("W_index_Q", latent.index_heads, d_query, latent.d_index),
                Projection("W_index_K", None, self.d_model, latent.d_index),
                Projection("W_index_mix", latent.index_heads, self.d_model, 1),
            ]
        return found


@dataclass(frozen=True)
class LayerState:
    """The values that a linear-attention, state-space or convolution layer keeps for one sequence."""

    recurrent: int
    convolution: int

    @property
    def bytes(self) -> int:
        """A recurrent state is a running sum, so it is kept in 32 bits. The convolution's inputs take 16."""
        return 4 * self.recurrent + 2 * self.convolution


@dataclass(frozen=True)
class FixedState:
    layers: int
    per_layer: LayerState


@dataclass(frozen=True)
class ModelShape:
    """A model's attention layers, and the fixed state of its other layers."""

    layers: tuple[AttentionLayer, ...]
    max_context: int | None = None
    # Set where the encoder's output has a fixed length, as in Whisper.
    source_context: int | None = None
    state: FixedState | None = None
    notes: tuple[str, ...] = ()

    @property
    def state_bytes(self) -> int:
        """For one sequence of any length."""
        return self.state.layers * self.state.per_layer.bytes if self.state else 0
