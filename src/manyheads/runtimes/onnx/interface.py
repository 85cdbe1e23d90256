"""A model as a function from named tensors to named tensors, which is all that a traced graph can take and give."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from manyheads.errors import ManyheadsError
from manyheads.models.generation import read
from manyheads.models.kinds import Kind
from manyheads.models.media import image_embedding, noise_pixels
from manyheads.models.model import HookedModel

PROMPT_LENGTH = "prompt_length"
_OUTPUTS = {
    Kind.FEATURES: ["last_hidden_state"],
    Kind.EMBEDDING: ["sentence_embedding", "last_hidden_state"],
    Kind.SPANS: ["start_logits", "end_logits"],
}
# A tracer takes sizes of 0 and 1 for constants, and equal sizes for one size.
_EXAMPLE_SIZES = {"batch": 2, "sequence": 4, "past": 3, "total": 7}


class TensorInterface(nn.Module):
    """A causal model also takes its cache and gives it back, with one key and one value tensor for each layer."""

    def __init__(self, hooked: HookedModel) -> None:
        super().__init__()
        self.model = hooked.model
        self.training = False
        self._pooling = hooked.pooling
        self._cache_argument = hooked.cache_argument
        self._accepted = set(inspect.signature(hooked.model.forward).parameters)
        self._results = _OUTPUTS.get(hooked.kind, ["logits"])
        cache = _cache_shapes(hooked) if hooked.kind == Kind.CAUSAL and hooked.causal else {}
        self.has_cache = bool(cache)

        # The shape of each input, with a name for each axis whose size is left free.
        self.inputs: dict[str, tuple[str | int, ...]] = {
            "input_ids": ("batch", "sequence"),
            "attention_mask": ("batch", "total" if cache else "sequence"),
        }
        if not cache and "token_type_ids" in self._accepted & set(hooked.tokenizer.model_input_names):
            self.inputs["token_type_ids"] = ("batch", "sequence")
        for name, (kv_heads, d_head) in cache.items():
            self.inputs[f"past_key_values.{name}"] = ("batch", kv_heads, "past", d_head)
        self.defaults: dict[str, Tensor] = {}  # of the inputs that may be left out
        if hooked.pooling and not hooked.pooling.include_prompt:
            self.inputs[PROMPT_LENGTH] = (1,)
            self.defaults[PROMPT_LENGTH] = torch.tensor([hooked.pooling.prompt_tokens])
        self.output_names = [*self._results, *(f"present.{name}" for name in cache)]

    def example_inputs(self) -> tuple[Tensor, ...]:
        examples = []
        for name, axes in self.inputs.items():
            shape = [_EXAMPLE_SIZES[axis] if isinstance(axis, str) else axis for axis in axes]
            dtype = self.model.dtype if name.startswith("past") else torch.long
            fill = 0 if name == "token_type_ids" else 1
            examples.append(torch.full(shape, fill, dtype=dtype, device=self.model.device))
        return tuple(examples)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if not self.has_cache:
            inputs: dict[str, Any] = dict(zip(self.inputs, tensors, strict=True))
            prompt_length = inputs.pop(PROMPT_LENGTH, None)
            if "use_cache" in self._accepted:
                inputs["use_cache"] = False
            output = self.model(**inputs, return_dict=True)
            if self._pooling:
                hidden = output.last_hidden_state
                pooled = self._pooling.embed(hidden, inputs["attention_mask"] > 0, prompt_length)
                return (pooled, hidden) if self._pooling.kind == Kind.EMBEDDING else (pooled,)
            return tuple(output[name] for name in self._results)

        ids, mask, *past = tensors
        # Given no config, every layer keeps all its entries, and a sliding window is only a mask.
        cache = DynamicCache()
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, index)
        inputs = {"input_ids": ids, "attention_mask": mask, self._cache_argument: cache}
        if "position_ids" in self._accepted:
            # Padding takes no position, as in `generate`.
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions.narrow(1, past[0].shape[2], ids.shape[1])
        logits = self.model(**inputs, use_cache=True, return_dict=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


class ImageInterface(nn.Module):
    """A vision model takes any number of images, of the size that its processor gives."""

    def __init__(self, hooked: HookedModel) -> None:
        super().__init__()
        self.model = hooked.model
        self.training = False
        self._embeds = hooked.kind == Kind.EMBEDDING
        self._example = noise_pixels(hooked.tokenizer, _EXAMPLE_SIZES["batch"])
        self.inputs: dict[str, tuple[str | int, ...]] = {"pixel_values": ("batch", *self._example.shape[1:])}
        self.defaults: dict[str, Tensor] = {}
        self.output_names = ["image_embedding" if self._embeds else "logits"]

    def example_inputs(self) -> tuple[Tensor, ...]:
        return (self._example.to(self.model.device),)

    def forward(self, *tensors: Tensor) -> Tensor:
        output = self.model(pixel_values=tensors[0], return_dict=True)
        return image_embedding(output) if self._embeds else output.logits


Interface = TensorInterface | ImageInterface


def _cache_shapes(hooked: HookedModel) -> dict[str, tuple[int, int]]:
    """The KV heads and their size for each tensor that the model really caches."""
    cache = read(hooked, torch.ones(1, 2, dtype=torch.long)).carried[hooked.cache_argument]
    shapes = {}
    for index, layer in enumerate(getattr(cache, "layers", [None])):
        if not isinstance(layer, DynamicLayer) or layer.keys is None:
            raise ManyheadsError(
                f"{hooked.name} keeps another state than keys and values in its layer {index}, which the graph "
                "has no input for; run it in transformers"
            )
        shapes[f"{index}.key"] = (layer.keys.shape[1], layer.keys.shape[3])
        shapes[f"{index}.value"] = (layer.values.shape[1], layer.values.shape[3])
    return shapes
