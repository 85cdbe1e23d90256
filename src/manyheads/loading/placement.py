"""Decide where a model's weights will lie, and in what precision, before any of them is read."""

from typing import Any

import torch
import transformers

from manyheads.compute.devices import free_memory_by_device, should_spread
from manyheads.compute.half_weights import HALF_PRECISION, layers_to_keep_in_half
from manyheads.compute.isolation import BUILDING
from manyheads.compute.memory import require_memory


def place(
    model_class: Any,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    *,
    may_stay_in: torch.dtype | None,
    may_spread: bool,
) -> dict[str, Any]:
    """The arguments of `from_pretrained` that put the model on `device`, or on all accelerators if it would crowd one.

    A large model that is to compute in `dtype` is loaded in `may_stay_in`, the dtype that it is stored in.
    """
    arguments: dict[str, Any] = {"dtype": dtype} | ({} if device.type == "cpu" else {"device_map": device})
    if not issubclass(model_class, transformers.PreTrainedModel) or "quantization_config" in config:
        return arguments  # its size cannot be told before it loads
    empty = empty_model(model_class, config, may_stay_in or dtype)
    parameters = empty.num_parameters()
    size = parameters * dtype.itemsize
    remedy = "--dtype bf16 halves that" if dtype.itemsize > 2 else "use a larger machine"
    rounds_a_buffer = any(buffer.dtype in HALF_PRECISION for buffer in empty.buffers())
    if may_stay_in and not rounds_a_buffer and (layers := layers_to_keep_in_half(empty)):
        arguments["dtype"] = may_stay_in
        size -= sum(layer.weight.nbytes for layer in layers)
        remedy = "use a larger machine"
    free = free_memory_by_device(device) if may_spread else {}
    if should_spread(size, list(free.values())):
        return arguments | {"device_map": "balanced", "max_memory": free}
    require_memory(size, device, f"loading {parameters:,} parameters", remedy)
    return arguments


def empty_model(model_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """The model without its numbers."""
    with BUILDING, torch.device("meta"):
        return model_class._from_config(type(config).from_dict(config.to_dict()), dtype=dtype)
