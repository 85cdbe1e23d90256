"""Save an edited model atomically, and prove that it comes back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from manyheads.errors import ManyheadsError
from manyheads.files.atomic import writing_folder
from manyheads.models.batch import Example
from manyheads.models.bundled import modeling_manyheads as bundled
from manyheads.models.loading import LoadOptions, load_model, quietly
from manyheads.models.model import HookedModel
from manyheads.models.opening import borrowed
from manyheads.runtime.devices import spread_like


def save_checkpoint(
    model: Any, tokenizer: Any, card: str, folder: Path, *, overwrite: bool, sources: Sequence[Path]
) -> None:
    with writing_folder(folder, overwrite=overwrite, sources=sources) as staging:
        save_model(model, tokenizer, staging)
        (staging / "README.md").write_text(card, encoding="utf-8")
        _verify(model, staging)


def _verify(model: Any, folder: Path) -> None:
    reloaded = load_mapped(folder, model.dtype)
    tensors = reloaded.state_dict()
    for name, tensor in model.state_dict().items():
        if name not in tensors or not torch.equal(tensors[name], tensor.to(tensors[name])):
            raise ManyheadsError(
                f"the saved {name} came back changed, so nothing was written; check the disk"
            )
    del tensors
    adopt_weights(reloaded, model)
    expected, found = _outputs(model), _outputs(reloaded)
    tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps) * expected.abs().max()
    if not (found - expected).abs().max() <= tolerance:
        raise ManyheadsError(
            "the saved model gave other logits than the one in memory, so nothing was written; remove any hooks "
            "or masks from the model and save again"
        )


def _outputs(model: Any) -> torch.Tensor:
    with borrowed(model, LoadOptions(dtype=model.dtype)):
        hooked = HookedModel(model, None, "the saved model")
        [batch] = hooked.batches([Example([*range(5, 10), *hooked.end_ids[:1]])])
        return hooked.outputs(batch)


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    # transformers renames legacy keys on loading only for its own classes, so a bundled one saves today's names.
    stock = not type(model).__name__.startswith(bundled.PREFIX)
    with quietly():
        model.save_pretrained(folder, save_original_format=stock)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def load_mapped(folder: Path, dtype: torch.dtype) -> Any:
    """In the dtype that it was saved in, its weights stay in the files until they are read."""
    return load_model(str(folder), LoadOptions("cpu", dtype), check_memory=False).model


def adopt_weights(model: Any, equal: Any) -> None:
    """Run `model` on the tensors and the backend of one whose weights are known to be the same, wherever those lie."""
    model.load_state_dict(equal.state_dict(), assign=True)
    devices = {name: buffer.device for name, buffer in equal.named_buffers(remove_duplicate=False)}
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, buffer.to(devices.get(name, equal.device)))
    # Backends differ by more than rounding: some leave Gemma 2's soft cap out.
    model.set_attn_implementation(equal.config._attn_implementation)
    spread_like(model, equal)
