"""The few images or recordings that the page shows, with their attention maps."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manyheads.analysis.reduction import PatternView, observe
from manyheads.analysis.shown import ShownText, stored_levels
from manyheads.files.extras import import_extra
from manyheads.models.batch import Example
from manyheads.models.media import COLUMNS_A_FRAME, Medium, patch_grid
from manyheads.models.model import HookedModel

_SHOWN = 2
_MOST_STEPS = 200  # on the time axis; neighbouring frames are joined


def shown_media(
    hooked: HookedModel, examples: Sequence[Example]
) -> list[tuple[ShownText, dict[str, NDArray[np.uint8]]]]:
    show = _shown_sound if hooked.medium == Medium.SOUND else _shown_image
    return [(show(hooked, example), _maps(hooked, example)) for example in examples[:_SHOWN]]


def _maps(hooked: HookedModel, example: Example) -> dict[str, NDArray[np.uint8]]:
    maps = {}

    def keep(view: PatternView) -> None:
        pattern = view.pattern[0]
        if example.heard and view.layer.stack != "dec":
            pattern = _in_steps(pattern, example.heard)
        if example.heard and view.layer.stack == "enc":
            frames = _in_steps(torch.ones_like(view.pattern[0, 0, 0]), example.heard)
            pattern = (_in_steps(pattern.mT, example.heard) / frames).mT
        maps[view.layer.name] = stored_levels(pattern)

    observe(hooked, hooked.batches([example]), "Shown input", keep)
    return maps


def _frames_a_step(heard: int) -> int:
    return math.ceil(heard / _MOST_STEPS)


def _in_steps(values: Tensor, heard: int) -> Tensor:
    """Sum the last axis over each step of the time axis, and leave out the silence after the recording."""
    return torch.stack([step.sum(-1) for step in values[..., :heard].split(_frames_a_step(heard), -1)], -1)


def _shown_sound(hooked: HookedModel, example: Example) -> ShownText:
    assert example.media is not None and example.heard
    extractor = hooked.tokenizer.feature_extractor
    step = _frames_a_step(example.heard) * COLUMNS_A_FRAME * extractor.hop_length / extractor.sampling_rate
    # The spectrogram is in quarters of a power of ten, and loudness is the root of the power.
    power = (10 ** (4 * example.media)).sum(0).unflatten(0, (-1, COLUMNS_A_FRAME)).sum(-1)
    loudness = _in_steps(power, example.heard).sqrt()
    media = {
        "seconds_a_step": step,
        "loudness": [round(level, 2) for level in (loudness / loudness.max()).tolist()],
    }
    times = [f"{index * step:.2f} s" for index in range(len(loudness))]
    read, predicted = _pieces(hooked, example.decoder_ids), _pieces(hooked, example.targets)
    return ShownText(_short_name(example), example, times, read, predicted, media)


def _shown_image(hooked: HookedModel, example: Example) -> ShownText:
    assert example.media is not None
    rows, columns = patch_grid(hooked.model, example.media)
    patches = [f"row {row}, column {column}" for row in range(rows) for column in range(columns)]
    media = {"rows": rows, "columns": columns, "picture": _picture(hooked.tokenizer, example.media)}
    caption = _pieces(hooked, example.decoder_ids) if example.decoder_ids else None
    return ShownText(_short_name(example), example, ["class token", *patches], caption, None, media)


def _picture(processor: Any, pixels: Tensor) -> str:
    """The image as the model saw it, as a JPEG in a data address."""
    settings = getattr(processor, "image_processor", processor)
    colours = pixels.movedim(0, -1)
    if settings.do_normalize:
        colours = colours * torch.tensor(settings.image_std) + torch.tensor(settings.image_mean)
    levels = (255 * colours).clamp(0, 255).to(torch.uint8).numpy()
    file = io.BytesIO()
    import_extra("PIL.Image", "images", "media").fromarray(levels).save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _pieces(hooked: HookedModel, ids: Sequence[int] | None) -> list[str]:
    return [hooked.text_tokenizer.decode([token]).replace("\ufffd", "·") or " " for token in ids or ()]


def _short_name(example: Example) -> str:
    """A page is passed on, so it names the file and not the folders above it."""
    return PurePath(example.name or "").name
