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
from manyheads.analysis.shown import ShownText, sink_positions, stored_levels
from manyheads.files.extras import import_extra
from manyheads.models.batch import Example
from manyheads.models.media import COLUMNS_A_FRAME, Medium, patch_grid
from manyheads.models.model import HookedModel

_MOST_STEPS = 200  # on the time axis; neighbouring frames are joined


def shown_media(
    hooked: HookedModel, examples: Sequence[Example]
) -> list[tuple[ShownText, dict[str, NDArray[np.uint8]]]]:
    show = _shown_sound if hooked.medium == Medium.SOUND else _shown_image
    return [(show(hooked, example), _maps(hooked, example)) for example in examples]


def _maps(hooked: HookedModel, example: Example) -> dict[str, NDArray[np.uint8]]:
    maps = {}

    def keep(view: PatternView) -> None:
        pattern = view.pattern[0]
        if view.layer.stack in ("dec", "text"):
            maps[view.layer.name] = stored_levels(pattern)
        elif example.heard:
            maps[view.layer.name] = _sound_levels(pattern, example.heard, view.layer.stack)
        else:
            class_token, patches = stored_levels(pattern[..., :1]), _levels_with_one_top(pattern[..., 1:])
            maps[view.layer.name] = np.concatenate([class_token, patches], -1)

    observe(hooked, hooked.batches([example]), "Shown input", keep)
    return maps


def _sound_levels(pattern: Tensor, heard: int, stack: str) -> NDArray[np.uint8]:
    """A key for each step of the recording, and a last one for all the padding after it, if there is any."""
    if stack == "enc":
        frames = _in_steps(torch.ones_like(pattern[0, 0]), heard)
        pattern = (_in_steps(pattern.mT, heard) / frames).mT
    levels = _levels_with_one_top(_in_steps(pattern, heard))
    if heard == pattern.shape[-1]:
        return levels
    return np.concatenate([levels, stored_levels(pattern[..., heard:].sum(-1, keepdim=True))], -1)


def _levels_with_one_top(pattern: Tensor) -> NDArray[np.uint8]:
    """The page names each row's largest weight. Where rounding would tie it with others, it is rounded up."""
    levels = stored_levels(pattern)
    top = pattern.argmax(-1, keepdim=True).cpu().numpy()
    highest = levels.max(-1, keepdims=True)
    tied = ((levels == highest).sum(-1, keepdims=True) > 1) & (highest > 0)
    np.put_along_axis(levels, top, highest + tied, -1)
    return levels


def _frames_a_step(heard: int) -> int:
    return math.ceil(heard / _MOST_STEPS)


def _in_steps(values: Tensor, heard: int) -> Tensor:
    """Sum the last axis over each step of the time axis, and leave out the padding after the recording."""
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
    padding = ["padding"] if example.heard < len(example) else []
    sinks = [len(times)] if padding else []
    keys = [*times, *padding]
    return ShownText(
        _short_name(example), example, keys, read, predicted, media, sinks, _text_sinks(hooked, example)
    )


def _shown_image(hooked: HookedModel, example: Example) -> ShownText:
    assert example.media is not None
    rows, columns = patch_grid(hooked.model, example.media)
    patches = [f"row {row}, column {column}" for row in range(rows) for column in range(columns)]
    media = {"rows": rows, "columns": columns, "picture": _picture(hooked.tokenizer, example.media)}
    caption = _pieces(hooked, example.decoder_ids) if example.decoder_ids else None
    keys = ["class token", *patches]
    return ShownText(
        _short_name(example), example, keys, caption, None, media, [], _text_sinks(hooked, example)
    )


def _text_sinks(hooked: HookedModel, example: Example) -> list[int]:
    return (
        sink_positions(hooked.text_tokenizer, example.decoder_ids, causal=True) if example.decoder_ids else []
    )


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
