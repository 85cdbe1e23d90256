"""A layer's rotary position embedding, applied to weights rather than to activations."""

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.modeling import modeling_manyheads as bundled
from manyheads.models.layers import Layer, text_config
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import stack_of
from manyheads.models.weights.views import row_of


def has_rope(hooked: HookedModel) -> bool:
    family = hooked.layers[0].family
    return family is not None and family.traits.rotary is not None


def rotated(
    hooked: HookedModel, layer: Layer, weights: Float[Tensor, "heads d_model d_head"], position: int
) -> Float[Tensor, "heads d_model d_head"]:
    """Query or key weights that give what the layer would compute for a token at `position`."""
    if not has_rope(hooked) or (layer.traits.rotary_if and not layer.declared(layer.traits.rotary_if)):
        return weights
    rotary = stack_of(hooked, layer).get_submodule("rotary_emb")
    arguments = [weights, torch.tensor([[position]], device=weights.device)]
    if row_of(layer).rotary_by_layer_type:
        arguments.append(text_config(hooked.model).layer_types[layer.index])
    cos, sin = bundled.whole_rotation(rotary(*arguments), layer.traits.rotary)
    return bundled.rotate(weights[None], cos.to(weights.device), sin.to(weights.device))[0]
