"""Which keys a query may see. There is one polarity: True means "may attend"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from manyheads.errors import ManyheadsError

ScoreShape = tuple[int, int, int, int]  # batch, heads, query, key


@dataclass(frozen=True)
class AttentionMask:
    """Every limit on one call's attention. `allowed` and `bias` broadcast to (batch, heads, query, key)."""

    causal: bool
    window: int | None
    allowed: Tensor | None
    bias: Tensor | None

    @property
    def by_position_only(self) -> bool:
        return self.allowed is None and self.bias is None

    def first_key(self, queries: int, keys: int) -> int:
        """Where the first query's window starts: no query can see a key before this one."""
        return 0 if self.window is None else max(0, keys - queries - self.window + 1)

    def additive(self, q: Tensor, keys: int, first_key: int = 0) -> Tensor | None:
        """What to add to the scores of the keys from `first_key` on: the bias, or -inf where blocked."""
        queries = q.shape[2]
        allowed = None if self.allowed is None else self.allowed[..., first_key:]
        bias = None if self.bias is None else self.bias[..., first_key:].to(q.dtype)
        past_the_window = self.window is not None and max(queries, keys - first_key) > self.window
        if past_the_window or (self.causal and queries > 1):
            band = self._band(queries, keys - first_key, q.device)
            allowed = band if allowed is None else allowed & band
        if allowed is None:
            return bias
        return torch.where(allowed, q.new_zeros(()) if bias is None else bias, -torch.inf)

    def _band(self, queries: int, keys: int, device: torch.device) -> Tensor:
        # The queries are the newest tokens, so the last query lines up with the last key.
        diagonal = keys - queries
        band = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
        if self.causal:
            band = band.tril(diagonal)
        if self.window is not None:
            band = band.triu(diagonal - self.window + 1).tril(diagonal + self.window - 1)
        return band


def read_masks(mask: Tensor | None, key_mask: Tensor | None, shape: ScoreShape) -> Tensor | None:
    """Check the caller's masks, and join them into one."""
    if mask is not None:
        _require_boolean(mask, "mask")
        mask = _four_axes(mask, "mask", shape)
    if key_mask is None:
        return mask
    # A tokenizer's attention_mask holds integers, with 1 for a real token.
    key_mask = key_mask if key_mask.is_floating_point() else key_mask.bool()
    _require_boolean(key_mask, "key_mask")
    batch, _, _, keys = shape
    if key_mask.shape != (batch, keys):
        raise ManyheadsError(
            f"key_mask must be (batch, key) = {(batch, keys)}, cached tokens included, "
            f"not {tuple(key_mask.shape)}"
        )
    key_mask = key_mask[:, None, None]
    return key_mask if mask is None else mask & key_mask


def read_bias(bias: Tensor | None, shape: ScoreShape) -> Tensor | None:
    if bias is None:
        return None
    if not bias.is_floating_point():
        raise ManyheadsError(
            f"score_bias is added to the scores and must hold floats, not {bias.dtype}; "
            "pass a boolean tensor as mask"
        )
    return _four_axes(bias, "score_bias", shape)


def _require_boolean(mask: Tensor, name: str) -> None:
    # Going by the dtype, not the values, costs no device sync and no graph break.
    if mask.dtype != torch.bool:
        raise ManyheadsError(
            f"a {mask.dtype} {name} is ambiguous: its 0 could mean 'blocked' or 'add nothing'. Pass booleans, "
            "True where attention is allowed, or pass numbers to add to the scores as score_bias"
        )


def _four_axes(tensor: Tensor, name: str, shape: ScoreShape) -> Tensor:
    full = tensor[None] if tensor.ndim == 2 else tensor
    if full.ndim == 3:
        full = full[:, None]
    if (
        full.ndim != 4
        or full.shape[3] != shape[3]
        or any(size != 1 and size != wanted for size, wanted in zip(full.shape, shape, strict=True))
    ):
        raise ManyheadsError(
            f"{name} must be (query, key), (batch, query, key) or (batch, heads, query, key) = {shape}, "
            f"cached keys included, where any axis but key may be 1; it is {tuple(tensor.shape)}"
        )
    return full
