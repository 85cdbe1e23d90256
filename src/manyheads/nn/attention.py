"""One attention layer that is multi-head, grouped-query or multi-query by its number of KV heads."""

import math
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from manyheads.calculator.widths import head_width
from manyheads.errors import ManyheadsError
from manyheads.nn.cache import KVCache
from manyheads.nn.kernels import attend_explicitly, attend_fused
from manyheads.nn.masks import AttentionMask, read_bias, read_masks
from manyheads.nn.projection import project
from manyheads.nn.rotary import rotate


class AttentionOutput(NamedTuple):
    """The layer's output and each head's part in it. `head_outputs` sum to `output`, less O's bias."""

    output: Float[Tensor, "batch query d_model"]
    patterns: Float[Tensor, "batch heads query key"]
    z: Float[Tensor, "batch query heads d_head"]
    head_outputs: Float[Tensor, "batch query heads d_model"]


class MultiHeadAttention(nn.Module):
    """Attention with `n_heads` query heads that share `n_kv_heads` key and value heads. Batch comes first.

    Args:
        n_kv_heads: `n_heads` (the default) is MHA, 1 is MQA, and a divisor between them is GQA.
        d_head: The width of a head; `d_model / n_heads` unless given.
        d_source: The width of cross-attention's source, or the widths of its key and value sources.
        causal: A query sees no later key.
        window: A query sees only keys fewer than this many positions away, its own included.
        rope_base: Turns on rotary positions with this base, such as 10,000.
        bias: All four projections have a bias.
        dropout: The share of attention weights dropped in training.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        n_kv_heads: int | None = None,
        *,
        d_head: int | None = None,
        d_source: int | tuple[int, int] | None = None,
        causal: bool = False,
        window: int | None = None,
        rope_base: float | None = None,
        bias: bool = False,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = d_model
        self.n_heads = n_heads
        self.n_kv_heads = n_heads if n_kv_heads is None else n_kv_heads
        self.d_head = head_width(d_model, n_heads, self.n_kv_heads, d_head)
        self.causal = causal
        self.window = window
        self.rope_base = rope_base
        self.dropout = dropout
        d_source = d_model if d_source is None else d_source
        d_key, d_value = d_source if isinstance(d_source, tuple) else (d_source, d_source)
        self._check_options(d_key, d_value)

        # Each projection serves all heads in one product; its output is then sliced into heads.
        self.q_proj = nn.Linear(d_model, n_heads * self.d_head, bias, device, dtype)
        self.k_proj = nn.Linear(d_key, self.n_kv_heads * self.d_head, bias, device, dtype)
        self.v_proj = nn.Linear(d_value, self.n_kv_heads * self.d_head, bias, device, dtype)
        self.o_proj = nn.Linear(n_heads * self.d_head, d_model, bias, device, dtype)

    def forward(
        self,
        x: Float[Tensor, "batch query d_model"],
        source: Float[Tensor, "batch key d_source"] | None = None,
        value_source: Float[Tensor, "batch key d_value_source"] | None = None,
        *,
        mask: Bool[Tensor, "... #query key"] | None = None,
        key_mask: Tensor | None = None,
        score_bias: Float[Tensor, "... #query key"] | None = None,
        cache: KVCache | None = None,
        positions: Int[Tensor, "... query"] | None = None,
        gates: Float[Tensor, "... heads"] | None = None,
        return_heads: bool = False,
    ) -> Float[Tensor, "batch query d_model"] | AttentionOutput:
        """Attend from `x` to itself, or to `source`. In both masks, True means "may attend".

        Args:
            value_source: Where the values come from, if not from the same tensor as the keys.
            mask: (query, key), (batch, query, key) or (batch, heads, query, key).
            key_mask: (batch, key), False or 0 at padding: a tokenizer's `attention_mask`.
            score_bias: Added to the scores, in any of `mask`'s shapes.
            cache: Takes the keys and values of `x`. With a `source` it is filled once and then reused.
            positions: (query) or (batch, query), for RoPE; by default they count on from the cache.
            gates: (heads) or (batch, heads), a factor on each head's output.
            return_heads: Return an `AttentionOutput`, with patterns and per-head outputs.
        """
        cross = source is not None
        source = x if source is None else source
        value_source = source if value_source is None else value_source
        past = 0 if cache is None else len(cache)

        # Everything is checked before the cache changes, so a refused call can be made again.
        self._check_inputs(x, source, value_source, positions, gates)
        if cross:
            self._check_cross(source, cache)
        keys = source.shape[1] if cross else past + x.shape[1]
        shape = (x.shape[0], self.n_heads, x.shape[1], keys)
        allowed = read_masks(mask, key_mask, shape)
        masks = AttentionMask(self.causal, self.window, allowed, read_bias(score_bias, shape))

        q = self._split_heads(project(self.q_proj, x))
        if cross and cache is not None and past:
            k, v = cache.keys, cache.values
        else:
            k = self._split_heads(project(self.k_proj, source))
            v = self._split_heads(project(self.v_proj, value_source))
            if self.rope_base is not None:
                if positions is None:
                    positions = torch.arange(past, past + x.shape[1], device=x.device)
                q, k = rotate(q, k, positions, self.rope_base)
            if cache is not None:
                k, v = cache.append(k, v)

        dropout = self.dropout if self.training else 0.0
        if return_heads:
            z, patterns = attend_explicitly(q, k, v, masks, dropout)
        else:
            z = attend_fused(q, k, v, masks, dropout)
        if gates is not None:
            z = z * gates[..., None, None].to(z.dtype)
        z = z.transpose(1, 2)
        output = project(self.o_proj, z.flatten(2))  # the heads, concatenated, times W_O
        if not return_heads:
            return output
        return AttentionOutput(output, patterns, z, torch.einsum("bqhd,hdm->bqhm", z, self.W_O))

    def _split_heads(self, projected: Tensor) -> Float[Tensor, "batch heads position d_head"]:
        return projected.unflatten(-1, (-1, self.d_head)).transpose(1, 2)

    # These four are views: writing to one changes the layer.

    @property
    def W_Q(self) -> Float[Tensor, "heads d_model d_head"]:
        return self.q_proj.weight.unflatten(0, (-1, self.d_head)).mT

    @property
    def W_K(self) -> Float[Tensor, "kv_heads d_source d_head"]:
        return self.k_proj.weight.unflatten(0, (-1, self.d_head)).mT

    @property
    def W_V(self) -> Float[Tensor, "kv_heads d_source d_head"]:
        return self.v_proj.weight.unflatten(0, (-1, self.d_head)).mT

    @property
    def W_O(self) -> Float[Tensor, "heads d_head d_model"]:
        return self.o_proj.weight.T.unflatten(0, (-1, self.d_head))

    @classmethod
    def from_torch(cls, module: nn.MultiheadAttention, *, causal: bool = False) -> Self:
        """A copy of a `torch.nn.MultiheadAttention`. It takes the batch first, and masks with True to keep."""
        if not isinstance(module, nn.MultiheadAttention):
            raise ManyheadsError(
                f"from_torch takes a torch.nn.MultiheadAttention, not {type(module).__name__}"
            )
        if module.bias_k is not None or module.add_zero_attn:
            raise ManyheadsError(
                "add_bias_kv and add_zero_attn append a key that this layer does not have; "
                "import a module that was built without them"
            )
        layer = cls(
            module.embed_dim,
            module.num_heads,
            d_source=(module.kdim, module.vdim),
            causal=causal,
            bias=module.in_proj_bias is not None,
            dropout=module.dropout,
            device="meta",
        )
        # torch stacks Q, K and V in one tensor where their widths agree.
        for name, parameter in module.named_parameters():
            kind = "bias" if name.endswith("bias") else "weight"
            letters = "qkv" if name.startswith("in_proj") else name[0]
            for letter, part in zip(letters, parameter.detach().chunk(len(letters)), strict=True):
                copy = nn.Parameter(part.clone(), parameter.requires_grad)
                layer.get_submodule(f"{letter}_proj").register_parameter(kind, copy)
        return layer.train(module.training)

    def extra_repr(self) -> str:
        names = "d_model", "n_heads", "n_kv_heads", "d_head", "causal", "window", "rope_base", "dropout"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names if getattr(self, name))

    def _check_options(self, d_key: int, d_value: int) -> None:
        for name, size in ("d_source", d_key), ("d_source", d_value), ("window", self.window):
            if size is not None and (not isinstance(size, int) or size < 1):
                raise ManyheadsError(f"{name} must be a whole number, 1 or more, not {size!r}")
        if not 0 <= self.dropout <= 1:
            raise ManyheadsError(f"dropout is a share from 0 to 1, not {self.dropout!r}")
        if self.rope_base is None:
            return
        if not 1 < self.rope_base < math.inf:
            raise ManyheadsError(f"rope_base must be above 1, such as 10000, not {self.rope_base!r}")
        if self.d_head % 2:
            nearest = " or ".join(str(width) for width in (self.d_head - 1, self.d_head + 1) if width)
            raise ManyheadsError(
                f"RoPE turns pairs of dimensions, so d_head cannot be {self.d_head}; set d_head to {nearest}"
            )

    def _check_inputs(
        self, x: Tensor, source: Tensor, value_source: Tensor, positions: Tensor | None, gates: Tensor | None
    ) -> None:
        if x.ndim != 3 or x.shape[2] != self.d_model:
            raise ManyheadsError(f"x must be (batch, query, {self.d_model}), not {tuple(x.shape)}")
        batch, queries, _ = x.shape
        keys = source.shape[1] if source.ndim == 3 else queries
        _require_shape("source", source, "(batch, key, width)", (batch, keys, self.k_proj.in_features))
        _require_shape(
            "value_source", value_source, "(batch, key, width)", (batch, keys, self.v_proj.in_features)
        )
        if positions is not None:
            if self.rope_base is None:
                raise ManyheadsError(
                    "positions only steer RoPE; build the layer with rope_base, or omit them"
                )
            shapes = (queries,), (1, queries), (batch, queries)
            _require_shape("positions", positions, "(query) or (batch, query)", *shapes)
        if gates is not None:
            _require_shape(
                "gates", gates, "(heads) or (batch, heads)", (self.n_heads,), (batch, self.n_heads)
            )

    def _check_cross(self, source: Tensor, cache: KVCache | None) -> None:
        if self.rope_base is not None:
            raise ManyheadsError(
                "RoPE needs queries and keys from one sequence; build cross-attention without rope_base"
            )
        if cache is not None and len(cache):
            wanted = (source.shape[0], self.n_kv_heads, source.shape[1], self.d_head)
            if cache.keys.shape != wanted:
                raise ManyheadsError(
                    f"this cache holds keys of shape {tuple(cache.keys.shape)} from another source, "
                    f"not {wanted}; use a new KVCache for each source"
                )


def _require_shape(name: str, tensor: Tensor, axes: str, *shapes: tuple[int, ...]) -> None:
    if not any(tensor.shape == shape for shape in shapes):
        raise ManyheadsError(f"{name} must be {axes} = {shapes[-1]}, not {tuple(tensor.shape)}")
