"""Prove that a saved checkpoint comes back as the model that it was saved from."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manyheads.compute.devices import spread_like
from manyheads.compute.precision import Float32Matmul
from manyheads.errors import ManyheadsError
from manyheads.loading.borrowing import borrowed
from manyheads.loading.checkpoint import LoadOptions, load_model
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.models.layers import plan_of
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.models.rebuilding import resting_buffers
from manyheads.plan import Plan

_SHORT_INPUT = 6
_PAST_THE_WINDOW = 32  # tokens; the logits of these are compared
_LONGEST_WINDOW = 8192  # a longer one is compared as a number only


def require_comes_back(model: Any, folder: Path) -> None:
    # In the dtype that they were saved in, the weights stay in the files until they are read.
    reloaded = load_model(str(folder), LoadOptions("cpu", model.dtype), check_memory=False).model
    tensors = reloaded.state_dict()
    for name, tensor in model.state_dict().items():
        if name not in tensors or not torch.equal(tensors[name], tensor.to(tensors[name])):
            raise ManyheadsError(
                f"the saved {name} came back changed, so nothing was written; check the disk"
            )
    del tensors
    _adopt_weights(reloaded, model)
    hooked, saved = HookedModel(model, None, "the model"), HookedModel(reloaded, None, "the saved model")
    if plan_of(saved.layers) != plan_of(hooked.layers):
        raise ManyheadsError(
            "the saved model came back with other attention windows or heads, so nothing was written; set them "
            "in the model's config, not on its layers"
        )
    for length in _test_lengths(hooked):
        expected, found = _outputs(hooked, length), _outputs(saved, length)
        tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps) * expected.abs().max()
        if not (found - expected).abs().max() <= tolerance:
            raise ManyheadsError(
                "the saved model gave other logits than the one in memory, so nothing was written; remove any "
                "hooks from the model and save again"
            )


def _adopt_weights(reloaded: Any, model: Any) -> None:
    """Let `reloaded` run on the tensors and the backend of `model`, so that the weights are in memory once."""
    reloaded.load_state_dict(model.state_dict(), assign=True)
    buffers = resting_buffers(model)
    for name, buffer in list(reloaded.named_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        # Casting a model rounds its rotary frequencies too, which shows on a long input.
        moved = buffer.to(buffers[name]) if name in buffers else buffer.to(model.device)
        setattr(reloaded.get_submodule(path), leaf, moved)
    reloaded.set_attn_implementation(model.config._attn_implementation)
    spread_like(reloaded, model)


def _windows(plan: Plan) -> list[int]:
    """The window of each layer, and of each KV head that has its own."""
    own = [keep.window for layer in plan.layers for keep in layer.keeps]
    return list(filter(None, [*own, *(layer.sliding_window for layer in plan.layers)]))


def _test_lengths(hooked: HookedModel) -> list[int]:
    """A short input, and one that is longer than every window."""
    limit = min(hooked.context, _LONGEST_WINDOW + 1)
    windows = [window for window in _windows(plan_of(hooked.layers)) if window < limit]
    long = max(windows, default=0) + _PAST_THE_WINDOW
    if hooked.medium != Medium.TEXT:
        return [0]  # an image or a recording has one size
    return [min(length, hooked.context) for length in (_SHORT_INPUT, long)]


def _outputs(hooked: HookedModel, length: int) -> Tensor:
    batch, last = (
        _text_batch(hooked, length) if hooked.medium == Medium.TEXT else (hooked.noise_batch(), None)
    )
    with borrowed(hooked.model, LoadOptions(dtype=hooked.model.dtype)), Float32Matmul():
        return hooked.outputs(batch, last)


def _text_batch(hooked: HookedModel, length: int) -> tuple[Batch, Tensor | None]:
    generator = torch.Generator().manual_seed(0)
    ends = hooked.end_ids[:1]  # which some classifiers look for
    ids = torch.randint(hooked.vocabulary_size, (length - len(ends),), generator=generator).tolist()
    [batch] = hooked.batches([Example([*ids, *ends])])
    # The logits of every position could take more memory than the weights.
    last = torch.arange(length, device=hooked.device)[None] >= length - _PAST_THE_WINDOW
    return batch, last if hooked.kind in LANGUAGE_MODELS else None
