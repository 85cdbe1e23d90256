"""A layer's rotary position embedding, applied to weights rather than to activations."""

import inspect

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.models.bundled import modeling_manyheads as bundled
from manyheads.models.layers import Layer, family_of
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import stack_of


def has_rope(hooked: HookedModel) -> bool:
    family = family_of(hooked.model)
    return family is not None and family.rope


def rotated(
    hooked: HookedModel, layer: Layer, weights: Float[Tensor, "heads d_model d_head"], position: int
) -> Float[Tensor, "heads d_model d_head"]:
    """Query or key weights that give what the layer would compute for a token at `position`."""
    if not has_rope(hooked):
        return weights
    rotary = stack_of(hooked, layer).get_submodule("rotary_emb")
    # Gemma 3 turns its windowed and its global layers at different rates.
    by_type = "layer_type" in inspect.signature(rotary.forward).parameters
    kind = {"layer_type": layer.attention.layer_type} if by_type else {}
    cos, sin = rotary(weights, torch.tensor([[position]], device=weights.device), **kind)
    return bundled.rotate(weights[None], cos.to(weights.device), sin.to(weights.device))[0]
