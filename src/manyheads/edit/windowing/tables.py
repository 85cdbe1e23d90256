"""Fit the tables by which a layer's keys and values are rounded. `modeling/rounding.py` says what they do.

Moments are taken before RoPE, on short passages, and then turned to positions all over the context. So they suit a
context of any length at the same cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.data.probes.recall import RecallDocument
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.evaluation.reading import read_long
from manyheads.modeling.rope import turned
from manyheads.modeling.rounding import Rounding, mixing_matrix
from manyheads.models.hooks.attention import AttentionInputs
from manyheads.models.hooks.sites import add_attention_hook
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.rotary import rope_of
from manyheads.plan import FIRST_TOKENS
from manyheads.progress import track

_POSITIONS = 64  # at which the moments are turned
_TINY = 1e-12  # for a head whose weights are zero


def fit_tables(
    hooked: HookedModel, documents: Sequence[RecallDocument], context: int, settings: WindowSettings
) -> dict[Layer, Rounding]:
    moments = {layer: _Moments(layer, *_frequencies(hooked, layer)) for layer in hooked.live_layers}
    with add_attention_hook(hooked.live_layers, lambda layer, inputs: moments[layer].add(inputs)):
        for document in track(documents, "Measuring keys"):
            start = max(1, document.questions_start - settings.statistics_tokens)
            read_long(hooked, [document.ids[0], *document.ids[start : document.questions_start]])
    positions = torch.randint(context, (_POSITIONS,), generator=torch.Generator().manual_seed(0))
    return {layer: own.rounding(positions, settings.ridge) for layer, own in moments.items()}


def _frequencies(hooked: HookedModel, layer: Layer) -> tuple[Tensor, bool]:
    """RoPE's, and whether a token's angles are always its position times those."""
    rope = rope_of(hooked, layer)
    if rope is None:
        return torch.zeros(0, device=layer.device), True
    frequencies = getattr(rope.module, "_".join([*rope.layer_type, "original_inv_freq"]))
    kind = str(rope.module.rope_type)
    # These change their frequencies with the text's length, or count the positions of an image in their own way.
    is_steady = "dynamic" not in kind and "longrope" not in kind and not hasattr(rope.module, "mrope_section")
    return frequencies.to(layer.device, torch.float32), is_steady


@dataclass
class _Moments:
    """Sums over tokens, for each KV head."""

    layer: Layer
    frequencies: Tensor
    is_steady: bool
    tokens: int = 0
    sums: dict[str, Tensor] = field(default_factory=dict)

    def add(self, inputs: AttentionInputs) -> None:
        kv_of_head = self.layer.kv_of_head
        readers = [kv_of_head.index(kv_head) for kv_head in range(self.layer.kv_heads)]
        back = -torch.arange(inputs.query.shape[2], device=inputs.query.device)[None]
        # The first tokens are never rounded, and are unlike all others.
        query = turned(inputs.query.float(), back, self.frequencies)[0, :, FIRST_TOKENS:]
        key = turned(inputs.key[:, readers].float(), back, self.frequencies)[0, :, FIRST_TOKENS:]
        key_products = key.mT @ key
        by_kv_head = torch.tensor(kv_of_head, device=key.device)
        new = {
            "key": key.sum(1),
            "key_products": key_products,
            "query_products": torch.zeros_like(key_products).index_add_(0, by_kv_head, query.mT @ query),
            "value_squares": inputs.value[0, readers, FIRST_TOKENS:].float().square().mean(-1).sum(-1),
        }
        self.sums = {name: self.sums.get(name, 0) + total.cpu().double() for name, total in new.items()}
        self.tokens += key.shape[1]

    def rounding(self, positions: Tensor, ridge: float) -> Rounding:
        means = {name: total / self.tokens for name, total in self.sums.items()}
        frequencies, mean = self.frequencies.cpu(), means["key"]
        if not self.is_steady:
            mean[:, : 2 * len(frequencies)] = 0
        # That of the mean key only in the dimensions where the mean is taken away.
        centred = means["key_products"] - _outer(mean, means["key"]) - _outer(means["key"] - mean, mean)
        keys = _over_positions(centred, positions, frequencies)
        queries = _over_positions(means["query_products"], positions, frequencies)
        matrix = _balancing(_spread(keys, ridge), _spread(queries, ridge))
        matrix = matrix @ mixing_matrix(self.layer.d_head, matrix.device).double()
        variance = (matrix.mT @ keys @ matrix).diagonal(0, 1, 2).mean(1)
        matrix = matrix / variance.clamp(min=_TINY).sqrt()[:, None, None]
        tables = mean, matrix, matrix.inverse(), means["value_squares"].clamp(min=_TINY).sqrt(), frequencies
        return Rounding(*(table.to(self.layer.device, torch.float32) for table in tables))


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[:, :, None] * right[:, None, :]


def _over_positions(
    products: Float[Tensor, "kv_heads d d"], positions: Tensor, frequencies: Tensor
) -> Tensor:
    """The mean of these second moments after RoPE at each of `positions`."""
    size = products.shape[-1]
    identity = torch.eye(size).expand(len(positions), 1, size, size)
    turns = turned(identity, positions[:, None], frequencies)
    return (turns.mT @ products.float() @ turns).mean(0).double()


def _spread(products: Tensor, ridge: float) -> Tensor:
    """Scaled to a mean variance of one, and with a share of the identity added."""
    variance = products.diagonal(0, 1, 2).mean(1).clamp(min=_TINY)
    return products / variance[:, None, None] + ridge * torch.eye(products.shape[-1])


def _balancing(keys: Tensor, queries: Tensor) -> Tensor:
    """The matrix under which keys, and queries under its inverse, have the same diagonal second moments.

    Rounding then puts the least noise into a score.
    """
    root = torch.linalg.cholesky(keys)
    strengths, directions = torch.linalg.eigh(root.mT @ queries @ root)
    return root.mT.inverse() @ directions * strengths[:, None] ** 0.25
