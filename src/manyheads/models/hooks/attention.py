"""Attention written out step by step, from the arguments that transformers gives to any backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.modeling.patterns import RoundedReads


@dataclass(frozen=True)
class Scoring:
    """All that turns queries and keys into a pattern. Masks and biases are [batch, 1 or heads, query, key]."""

    scaling: float
    mask: Tensor | None = None  # true where a key can be seen, or else a number to add to the score
    causal: bool = False  # in place of a mask: query i sees the keys up to i
    softcap: float | None = None
    position_bias: Tensor | None = None
    sinks: Tensor | None = None  # one logit for each head
    rounded: RoundedReads | None = None  # where heads keep their far past in few bits

    @property
    def fusable(self) -> bool:
        """Whether torch's fused attention computes the same."""
        return all(part is None for part in (self.softcap, self.position_bias, self.sinks, self.rounded))

    def of_heads(self, heads: Sequence[int]) -> "Scoring":
        def select(tensor: Tensor | None) -> Tensor | None:
            return tensor if tensor is None or tensor.shape[1] == 1 else tensor[:, list(heads)]

        sinks = None if self.sinks is None else self.sinks[list(heads)]
        rounded = self.rounded and RoundedReads(
            *(part[:, list(heads)] for part in vars(self.rounded).values())
        )
        mask, position_bias = select(self.mask), select(self.position_bias)
        return replace(self, mask=mask, position_bias=position_bias, sinks=sinks, rounded=rounded)

    def of_queries(self, positions: Tensor, keys: int) -> "Scoring":
        """For the queries at these positions alone."""

        def select(tensor: Tensor | None) -> Tensor | None:
            return tensor if tensor is None or tensor.shape[2] == 1 else tensor[:, :, positions]

        mask = select(self.mask)
        if self.causal:
            mask = (torch.arange(keys, device=positions.device) <= positions[:, None])[None, None]
        rounded = self.rounded and replace(self.rounded, far=self.rounded.far[:, :, positions])
        position_bias = select(self.position_bias)
        return replace(self, mask=mask, causal=False, position_bias=position_bias, rounded=rounded)

    def visible(self, query: Tensor, key: Tensor) -> Bool[Tensor, "batch _heads query key"]:
        """The keys that each query can see. The head axis has size one if all heads see the same."""
        mask = self._dense_mask(query.shape[-2], key.shape[-2], query.device)
        if mask is None:
            mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=query.device)
        elif mask.dtype != torch.bool:
            mask = mask > torch.finfo(mask.dtype).min / 2
        return mask.expand(len(query), -1, query.shape[-2], key.shape[-2])

    def pattern(
        self, query: Float[Tensor, "*batch heads query d_head"], key: Float[Tensor, "*batch heads key d_head"]
    ) -> Float[Tensor, "*batch heads query key"]:
        return self.softmax_(self.scores(query, key))

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """What enters the softmax, before the mask, in float32."""
        scores = (query.float() @ key.float().mT).mul_(self.scaling)
        if self.rounded is not None:
            scores = self.rounded.scores(query.float() * self.scaling, scores)
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        return scores if self.position_bias is None else scores + self.position_bias

    def softmax_(self, scores: Tensor) -> Tensor:
        """From scores, which it overwrites, to the pattern."""
        mask = self._dense_mask(scores.shape[-2], scores.shape[-1], scores.device)
        if mask is not None and mask.dtype == torch.bool:
            # Not minus infinity, since a row of left padding sees no key at all.
            scores.masked_fill_(~mask, torch.finfo(scores.dtype).min)
        elif mask is not None:
            scores = scores + mask
        if self.sinks is None:
            return scores.softmax(-1)
        # A learned sink takes a share of every row and writes nothing.
        sinks = self.sinks.to(scores)[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]

    def z(self, pattern: Tensor, value: Tensor) -> Tensor:
        """The heads' outputs under this pattern."""
        return pattern @ value if self.rounded is None else self.rounded.z(pattern, value)

    def after_hooks(self, keys: tuple[Tensor, Tensor], values: tuple[Tensor, Tensor]) -> "Scoring":
        """Each pair is as the hooks found it and as they left it. What they replaced is read as given, unrounded."""
        if self.rounded is None:
            return self
        new_key, new_value = ((before != after).any(-1, keepdim=True) for before, after in (keys, values))
        # The differences are zero, and pass the gradient on to the hooks.
        rounded = RoundedReads(
            self.rounded.far,
            torch.where(new_key, keys[1], self.rounded.key + (keys[1] - keys[0])),
            torch.where(new_value, values[1], self.rounded.value + (values[1] - values[0])),
            self.rounded.variance.masked_fill(new_key.mT, 0),
            self.rounded.key_inverse,
        )
        return replace(self, rounded=rounded)

    def fused(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """The heads' outputs, without forming their patterns."""
        return nn.functional.scaled_dot_product_attention(
            query, key, value, self.mask, dropout, is_causal=self.causal, scale=self.scaling
        )

    def _dense_mask(self, queries: int, keys: int, device: torch.device) -> Tensor | None:
        if not self.causal:
            return self.mask
        return torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril()


@dataclass(frozen=True)
class AttentionInputs:
    """What a layer attends with, after RoPE and QK-norm. Heads that share a KV head each have a copy of it."""

    query: Float[Tensor, "batch heads query d_head"]
    key: Float[Tensor, "batch heads key d_head"]
    value: Float[Tensor, "batch heads key d_value"]
    scoring: Scoring


def read_scoring(
    module: nn.Module, backend: str, query: Tensor, key: Tensor, mask: Any, options: Mapping[str, Any]
) -> Scoring:
    """Read a call that was meant for `backend`. Each backend has its own form of mask."""
    if options.get("read_index") is not None:
        raise ManyheadsError(
            "hooks inside attention cannot read the paged cache of generate_batch; use generate"
        )
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if mask is not None and not isinstance(mask, Tensor):
        mask = _flex_mask(mask, query, key)
    elif "flash" in backend and (mask is None or mask.ndim == 2):
        mask = _flash_mask(mask, query, key, is_causal, options)
    scaling = options.get("scaling")
    return Scoring(
        scaling=query.shape[-1] ** -0.5 if scaling is None else scaling,
        mask=mask,
        # The fused backends are given no mask where a plain causal one would do.
        causal=mask is None and backend != "eager" and is_causal and query.shape[2] > 1,
        softcap=options.get("softcap"),
        position_bias=options.get("position_bias"),
        sinks=options.get("s_aux"),
        rounded=options.get("rounded"),
    )


def _flex_mask(block_mask: Any, query: Tensor, key: Tensor) -> Tensor:
    from torch.nn.attention.flex_attention import create_mask

    return create_mask(block_mask.mask_mod, len(query), 1, query.shape[2], key.shape[2], query.device)


def _flash_mask(
    padding: Tensor | None, query: Tensor, key: Tensor, is_causal: bool, options: Mapping[str, Any]
) -> Tensor:
    """FlashAttention is told only of padding, and works out causality, windows and packing by itself."""
    queries, keys = query.shape[2], key.shape[2]
    filled = keys if padding is None else padding.shape[1]  # a static cache has empty slots at its end
    key_index = torch.arange(keys, device=query.device)
    distance = torch.arange(filled - queries, filled, device=query.device)[:, None] - key_index
    visible = torch.ones(len(query), queries, keys, dtype=torch.bool, device=query.device)
    if is_causal:
        visible &= distance >= 0
    if options.get("sliding_window"):
        visible &= distance.abs() < options["sliding_window"]
    positions = options.get("position_ids")
    if padding is not None:
        visible &= nn.functional.pad(padding.bool(), (0, keys - filled))[:, None]
    elif positions is not None and positions.ndim == 2 and queries == keys:
        # Texts that are packed into one row each count their positions from zero.
        text = (positions == 0).cumsum(-1)
        visible &= text[:, :, None] == text[:, None, :]
    return visible[:, None]
