"""Save an edited model atomically, and prove that it comes back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from manyheads.errors import ManyheadsError
from manyheads.files.atomic import writing_folder
from manyheads.models.batch import Example
from manyheads.models.loading import Loading
from manyheads.models.opening import borrowed
from manyheads.models.saving import adopt_weights, load_mapped, save_model
from manyheads.models.subject import Subject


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
    expected, found = (_outputs(each) for each in (model, reloaded))
    tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps) * expected.abs().max()
    if not (found - expected).abs().max() <= tolerance:
        raise ManyheadsError(
            "the saved model gave other logits than the one in memory, so nothing was written; remove any hooks "
            "or masks from the model and save again"
        )


def _outputs(model: Any) -> torch.Tensor:
    with borrowed(model, Loading(dtype=model.dtype)):
        subject = Subject(model, None, "the saved model")
        [batch] = subject.batches([Example([*range(5, 10), *subject.end_ids[:1]])])
        return subject.outputs(batch)
