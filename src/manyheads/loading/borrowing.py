"""Put a model into the state that a verb needs, and give it back as it was."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch

from manyheads.compute.devices import choose_device, choose_dtype, is_quantised
from manyheads.compute.half_weights import HalfWeightLinear, layers_to_keep_in_half
from manyheads.compute.memory import require_memory
from manyheads.errors import ManyheadsError
from manyheads.loading.checkpoint import LoadOptions


@contextmanager
def borrowed(model: Any, load_options: LoadOptions) -> Iterator[None]:
    """The model in evaluation mode, with frozen weights, on the device and in the dtype that were asked for."""
    if any(parameter.is_inference() and parameter.requires_grad for parameter in model.parameters()):
        raise ManyheadsError(
            "the model was made under torch.inference_mode, so no gradient can pass its weights; load it outside that"
        )
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        model.eval().requires_grad_(False)
        offloaded = any(parameter.is_meta for parameter in model.parameters())
        if not offloaded and not is_quantised(model):
            _convert(model, load_options, undo)
        yield


def parameter_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """What each parameter is when transformers loads the model in `dtype`. T5's `wo` would overflow in float16."""
    kept = list(model._keep_in_fp32_modules_strict or ()) if dtype.itemsize < 4 else []
    if dtype == torch.float16:
        kept += model._keep_in_fp32_modules or ()
    return {
        name: torch.float32 if any(re.search(part.replace("*", ".*"), name) for part in kept) else dtype
        for name, _ in model.named_parameters(remove_duplicate=False)
    }


def _convert(model: Any, options: LoadOptions, undo: ExitStack) -> None:
    moves = options.device != "auto"
    device = choose_device(options.device) if moves else model.device
    dtype = choose_dtype(options.dtype, device, model.dtype, full_precision=options.full_precision)
    if dtype == model.dtype and not moves:
        return
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    if moves and (astray := [each.device for each in tensors.values() if each.device.type != device.type]):
        raise ManyheadsError(f"the model is on {astray[0]}; move it to {device} first, or leave device out")

    half_layers = layers_to_keep_in_half(model) if options.read_only and options.dtype == "auto" else []
    stay_in_half = {layer.weight for layer in half_layers}
    dtypes = {
        name: wanted
        for name, wanted in parameter_dtypes(model, dtype).items()
        if name in tensors and tensors[name] not in stay_in_half and tensors[name].dtype != wanted
    }
    size = (
        sum(tensors[name].numel() for name in dtypes if tensors[name].device == model.device) * dtype.itemsize
    )
    require_memory(size, device, f"a copy of the model in {dtype}", f"pass dtype={model.dtype}")

    backend = model.config._attn_implementation
    if "flash" in str(backend) and dtype == torch.float32 != model.dtype:  # it takes half precision alone
        undo.callback(model.set_attn_implementation, backend)
        model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    for name, tensor in tensors.items():
        undo.callback(setattr, tensor, "data", tensor.data)
        tensor.data = tensor.data.to(device if moves else tensor.device, dtypes.get(name, tensor.dtype))
    for layer in half_layers:
        undo.callback(setattr, layer, "__class__", type(layer))
        layer.__class__ = HalfWeightLinear
