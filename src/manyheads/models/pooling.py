"""What sentence-transformers does after a transformer: it pools the tokens, and runs a few more layers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from manyheads.models.kinds import Kind


@dataclass(frozen=True)
class Pooling:
    modes: list[str]
    steps: list[Callable[[Tensor], Tensor]]  # dense layers and norms, and last the cut to `truncate_dim`
    width: int  # of the result
    kind: Kind  # the result is an embedding, or a cross-encoder's scores
    include_prompt: bool
    prompt_tokens: int  # the first tokens, which are left out after the default prompt

    def embed(
        self,
        hidden: Float[Tensor, "batch position d_model"],
        mask: Bool[Tensor, "batch position"],
        prompt_tokens: Tensor | None = None,
    ) -> Float[Tensor, "batch width"]:
        mask = mask & (
            mask.long().cumsum(1) > (self.prompt_tokens if prompt_tokens is None else prompt_tokens)
        )
        embedding = torch.cat([_pooled(mode, hidden, mask) for mode in self.modes], -1)
        for step in self.steps:
            embedding = step(embedding)
        return embedding


def _pooled(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], torch.finfo(hidden.dtype).min).amax(1)
    # Every other mode is a weighted sum of the tokens.
    order = mask.long().cumsum(1)
    if mode == "cls":
        mask = mask & (order == 1)
    if mode == "lasttoken":
        mask = mask & (order == order[:, -1:])
    weights = mask.to(hidden.dtype)
    if mode == "weightedmean":
        weights = weights * torch.arange(1, hidden.shape[1] + 1, device=hidden.device)
    total = weights.sum(1, keepdim=True).clamp(min=1)
    summed = (hidden * weights[..., None]).sum(1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
