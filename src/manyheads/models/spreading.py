"""A model whose blocks lie on several devices, which Accelerate's hooks carry the activations between."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate import dispatch_model

from manyheads.models.memory import free_memory
from manyheads.models.team import team_size


def room_on_devices(device: torch.device) -> dict[int, int]:
    """The free bytes of each accelerator that one model may take. A launched process has only its own."""
    count = torch.accelerator.device_count() if device.type == "cuda" and team_size() == 1 else 0
    return {index: free_memory(torch.device(device.type, index)) for index in range(count)}


def should_spread(size: int, rooms: Sequence[int]) -> bool:
    """Gradients and activations need room too, so weights that take over half of the first device are spread."""
    return len(rooms) > 1 and rooms[0] / 2 < size <= sum(rooms)


def is_spread(model: Any) -> bool:
    return len({parameter.device for parameter in model.parameters()}) > 1


def spread_like(model: Any, original: Any) -> None:
    """Give `model`, whose weights lie where `original`'s do, the same hooks."""
    if is_spread(model) and (device_map := getattr(original, "hf_device_map", None)):
        # Accelerate takes a CPU in the map for mere storage, unless it is named as the main device.
        on_cpu = any(parameter.is_cpu for parameter in model.parameters())
        dispatch_model(model, device_map, main_device="cpu" if on_cpu else None, force_hooks=True)
