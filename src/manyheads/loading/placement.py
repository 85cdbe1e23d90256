"""Decide where a model's weights will lie, and in what precision, before any of them is read."""

from typing import Any

import torch
import transformers

from manyheads.compute.devices import free_memory_by_device, should_spread
from manyheads.compute.half_weights import HALF_PRECISION, narrowable_layers
from manyheads.compute.memory import require_memory
from manyheads.loading.source import Source

_FEWEST_NARROW_WEIGHTS = 10**9  # in a smaller model, the memory saved is not worth the time


def suits_narrow_weights(
    model_class: Any, config: Any, source: Source, stored_dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether this is a large model on a CPU, and loading it in its stored half precision would round nothing."""
    if device.type != "cpu" or stored_dtype not in HALF_PRECISION:
        return False
    skeleton = _skeleton(model_class, config, stored_dtype)
    if skeleton is None or skeleton.num_parameters() < _FEWEST_NARROW_WEIGHTS:
        return False
    if any(buffer.dtype in HALF_PRECISION for buffer in skeleton.buffers()):
        return False
    dtypes = {tensor.dtype for tensor in source.stored_tensors().values() if tensor.is_floating_point()}
    return dtypes == {stored_dtype}


def place(
    model_class: Any, config: Any, dtype: torch.dtype, device: torch.device, *, may_spread: bool, narrow: bool
) -> dict[str, Any]:
    """The arguments that put the model on `device`, or on all accelerators if it would crowd one."""
    whole = {} if device.type == "cpu" else {"device_map": device}
    skeleton = _skeleton(model_class, config, dtype)
    if skeleton is None:
        return whole
    parameters = skeleton.num_parameters()
    size = parameters * dtype.itemsize
    if narrow:
        size -= sum(layer.weight.nbytes // 2 for layer in narrowable_layers(skeleton))
    free = free_memory_by_device(device) if may_spread else {}
    if should_spread(size, list(free.values())):
        return {"device_map": "balanced", "max_memory": free}
    remedy = "--dtype bf16 halves that" if dtype.itemsize > 2 and not narrow else "use a larger machine"
    require_memory(size, device, f"loading {parameters:,} parameters", remedy)
    return whole


def _skeleton(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """The model without its numbers, or None if its size cannot be told before it loads."""
    if not issubclass(model_class, transformers.PreTrainedModel) or "quantization_config" in config:
        return None
    with torch.device("meta"):
        return model_class._from_config(type(config).from_dict(config.to_dict()), dtype=dtype)
