"""Write a model and its tokenizer as transformers does, and read it back without a second copy in memory."""

from pathlib import Path
from typing import Any

import torch

from manyheads.models import modeling_manyheads as bundled
from manyheads.models.loading import Loading, load_model, quietly
from manyheads.models.spreading import spread_like


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    # transformers renames legacy keys on loading only for its own classes, so a bundled one saves today's names.
    stock = not type(model).__name__.startswith(bundled.PREFIX)
    with quietly():
        model.save_pretrained(folder, save_original_format=stock)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def load_mapped(folder: Path, dtype: torch.dtype) -> Any:
    """In the dtype that it was saved in, its weights stay in the files until they are read."""
    return load_model(str(folder), Loading("cpu", dtype), check_room=False).model


def adopt_weights(model: Any, equal: Any) -> None:
    """Run `model` on the tensors and the backend of one whose weights are known to be the same, wherever those lie."""
    model.load_state_dict(equal.state_dict(), assign=True)
    homes = {name: buffer.device for name, buffer in equal.named_buffers(remove_duplicate=False)}
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, buffer.to(homes.get(name, equal.device)))
    # Backends differ by more than rounding: some leave Gemma 2's soft cap out.
    model.set_attn_implementation(equal.config._attn_implementation)
    spread_like(model, equal)
