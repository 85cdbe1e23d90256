"""A layer's rotary position embedding: on weights, and on activations in either direction."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.modeling.rope import rotate, whole_rotation
from manyheads.models.hooks.attached import before_forward
from manyheads.models.layers import Layer, text_config
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import stack_of
from manyheads.models.weights.views import row_of


@dataclass(frozen=True)
class Rotation:
    """RoPE at the positions from `start` on. It acts on [batch, position, d_head]."""

    cos: Tensor  # [batch or 1, position, the dimensions that turn]
    sin: Tensor
    start: int = 0

    def apply(self, rows: Tensor) -> Tensor:
        return rotate(rows[:, None], self.cos, self.sin)[:, 0]

    def undo(self, rows: Tensor) -> Tensor:
        # YaRN and LongRoPE stretch what they turn.
        cos, sin = self.cos.float(), self.sin.float()
        stretch = cos.square() + sin.square()
        return Rotation(cos / stretch, -sin / stretch).apply(rows)

    def transposed(self) -> "Rotation":
        """It takes a direction that reads turned vectors to one that reads them as they were."""
        return Rotation(self.cos, -self.sin, self.start)

    def at(self, positions: Tensor) -> "Rotation":
        return Rotation(self.cos[:, positions - self.start], self.sin[:, positions - self.start])

    def since(self, position: int) -> "Rotation":
        return Rotation(self.cos[:, position - self.start :], self.sin[:, position - self.start :], position)

    def after(self, earlier: "Rotation | None", start: int) -> "Rotation":
        """This pass's rotation, which begins at `start`, joined to those of the same sequence's earlier passes."""
        kept = 0 if earlier is None else start - earlier.start
        if earlier is None or not 0 < kept <= earlier.cos.shape[1] or len(earlier.cos) != len(self.cos):
            return Rotation(self.cos, self.sin, start)
        cos = torch.cat([earlier.cos[:, :kept], self.cos], 1)
        sin = torch.cat([earlier.sin[:, :kept], self.sin], 1)
        return Rotation(cos, sin, earlier.start)


def has_rope(hooked: HookedModel) -> bool:
    family = hooked.layers[0].family
    return family is not None and family.traits.rotary is not None


def rotates(layer: Layer) -> bool:
    traits = layer.traits
    return traits.rotary is not None and (traits.rotary_if is None or bool(layer.declared(traits.rotary_if)))


def hook_rotation(layer: Layer, look: Callable[[Rotation], None]) -> AbstractContextManager[None]:
    """Show `look` the rotation that the layer is given in each pass, if it has RoPE."""

    def call(_: nn.Module, __: object, keywords: dict[str, Any]) -> None:
        look(Rotation(*whole_rotation(keywords["position_embeddings"], layer.traits.rotary)))

    return before_forward(layer.attention, call) if rotates(layer) else nullcontext()


@dataclass(frozen=True)
class Rope:
    """One layer's rotary embedding, apart from its model."""

    module: nn.Module
    layer_type: tuple[str, ...]  # for the module, where local and global layers turn at different rates
    kind: str | None

    def turned(self, weights: Tensor, position: int) -> Tensor:
        angles = self.module(weights, torch.tensor([[position]], device=weights.device), *self.layer_type)
        cos, sin = whole_rotation(angles, self.kind)
        return Rotation(cos.to(weights.device), sin.to(weights.device)).apply(weights)


def rope_of(hooked: HookedModel, layer: Layer) -> Rope | None:
    if not has_rope(hooked) or not rotates(layer):
        return None
    by_type = row_of(layer).rotary_by_layer_type
    layer_type = (text_config(hooked.model).layer_types[layer.index],) if by_type else ()
    return Rope(stack_of(hooked, layer).get_submodule("rotary_emb"), layer_type, layer.traits.rotary)


def rotated(
    hooked: HookedModel, layer: Layer, weights: Float[Tensor, "heads d_model d_head"], position: int
) -> Float[Tensor, "heads d_model d_head"]:
    """Query or key weights that give what the layer would compute for a token at `position`."""
    rope = rope_of(hooked, layer)
    return weights if rope is None else rope.turned(weights, position)
