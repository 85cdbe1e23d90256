"""Save an edited model atomically, and prove that it comes back."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manyheads.compute.devices import spread_like
from manyheads.compute.isolation import exclusive, isolated
from manyheads.compute.precision import Float32Matmul
from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import writing_folder
from manyheads.loading.checkpoint import LoadOptions, load_model
from manyheads.loading.opening import borrowed
from manyheads.models.batch import Batch, Example
from manyheads.models.families import is_bundled
from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.models.rebuilding import config_fields, resting_buffers
from manyheads.models.windows import layer_windows
from manyheads.runtimes.transformers.companions import copy_companions

_SHORT_INPUT = 6
_PAST_THE_WINDOW = 32  # tokens; the logits of these are compared
_LONGEST_WINDOW = 8192  # a longer one is compared as a number only


def save_checkpoint(
    model: Any,
    tokenizer: Any,
    card: Mapping[str, bytes],
    folder: Path,
    *,
    overwrite: bool,
    sources: Sequence[Path],
    companions: Mapping[str, Path] | None = None,
) -> None:
    with (
        exclusive(model),
        isolated(),
        writing_folder(folder, overwrite=overwrite, sources=sources) as staging,
    ):
        save_model(model, tokenizer, staging)
        gone = copy_companions(companions or {}, staging)
        for name, content in card.items():
            (staging / name).write_bytes(content)
        _verify(model, staging)
    if gone:
        warnings.warn(f"{folder} lacks files that have gone from its source: {', '.join(gone)}", stacklevel=3)


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    # transformers renames legacy keys on loading only for its own classes, so a bundled one saves today's names.
    stock = not is_bundled(model.config)
    with isolated():
        model.save_pretrained(folder, save_original_format=stock)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    fields = config_fields(model.config)
    if fields != model.config.to_dict():
        (folder / "config.json").write_text(
            json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8"
        )


def _verify(model: Any, folder: Path) -> None:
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
    if _windows(saved) != _windows(hooked):
        raise ManyheadsError(
            "the saved model came back with other attention windows, so nothing was written; state the windows "
            "in the model's config, not on its layers"
        )
    for length in _test_lengths(hooked):
        expected, found = _outputs(hooked, length), _outputs(saved, length)
        tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps) * expected.abs().max()
        if not (found - expected).abs().max() <= tolerance:
            raise ManyheadsError(
                "the saved model gave other logits than the one in memory, so nothing was written; remove any "
                "hooks or masks from the model and save again"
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
    # Backends differ by more than rounding: some leave Gemma 2's soft cap out.
    reloaded.set_attn_implementation(model.config._attn_implementation)
    spread_like(reloaded, model)


def _windows(hooked: HookedModel) -> list[int | None]:
    """The window of each layer, and of each KV head that has its own."""
    return [window for layer in hooked.layers for window in (layer.sliding_window, *layer_windows(layer))]


def _test_lengths(hooked: HookedModel) -> list[int]:
    """A short input, and one that is longer than every window."""
    windows = [
        window for window in _windows(hooked) if window and window < min(hooked.context, _LONGEST_WINDOW + 1)
    ]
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
