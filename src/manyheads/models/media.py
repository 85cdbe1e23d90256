"""Models that read images or sound: how they are called, and where their embedding is."""

from enum import StrEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from manyheads.errors import ManyheadsError
from manyheads.models.batch import Batch, Example
from manyheads.models.layers import Layer

# Whisper's encoder has one position for every two columns of its spectrogram.
COLUMNS_A_FRAME = 2


class Medium(StrEnum):
    TEXT = "text"
    IMAGES = "images"
    SOUND = "sound"


def medium_of(model: Any, layers: list[Layer]) -> Medium:
    if model.main_input_name == "pixel_values" or layers[0].stack == "vision":
        return Medium.IMAGES
    return Medium.SOUND if model.main_input_name == "input_features" else Medium.TEXT


def media_inputs(batch: Batch, medium: Medium, dtype: torch.dtype) -> dict[str, Any]:
    """The model's arguments. The decoder's side of the batch is a transcript, or the captions of CLIP's images."""
    assert batch.media is not None
    media = batch.media.to(dtype)
    if medium == Medium.SOUND:
        return {"input_features": media, "decoder_input_ids": batch.decoder_ids, "use_cache": False}
    if batch.decoder_mask is None:
        return {"pixel_values": media}
    return {
        "pixel_values": media,
        "input_ids": batch.decoder_ids,
        "attention_mask": batch.decoder_mask.long(),
    }


def image_embedding(output: Any) -> Tensor:
    """With two towers both embeddings stand side by side, so that a cosine is the mean of the two cosines."""
    towers = [normalize(output[name]) for name in ("image_embeds", "text_embeds") if name in output]
    if towers:
        return torch.cat(towers, -1)
    if "last_hidden_state" not in output:
        raise ManyheadsError("this model gives neither classes nor an embedding; open its base model instead")
    return output["last_hidden_state"][:, 0]


def vision_config(model: Any) -> Any:
    return getattr(model.config, "vision_config", model.config)


def patch_grid(model: Any, pixels: Tensor) -> tuple[int, int]:
    """The rows and columns of patches in an image."""
    side = vision_config(model).patch_size
    height, width = (side, side) if isinstance(side, int) else side
    return pixels.shape[-2] // height, pixels.shape[-1] // width


def image_example(model: Any, pixels: Tensor, **others: Any) -> Example:
    """Its ids only hold the places of the class token and the patches."""
    rows, columns = patch_grid(model, pixels)
    return Example([0] * (1 + rows * columns), media=pixels, **others)


def noise_pixels(processor: Any, count: int) -> Tensor:
    """Random images as the processor gives them, whose size need not be the one in the model's config."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, 48, 48, 3), dtype=torch.uint8, generator=generator)
    return processor(images=list(images.numpy()), return_tensors="pt")["pixel_values"]


def noise_example(model: Any, medium: Medium, has_text: bool) -> Example:
    """An input of the model's own size, for checks and timing."""
    generator = torch.Generator().manual_seed(0)
    text = [3, 4, 5, 6] if has_text else None
    if medium == Medium.SOUND:
        frames = model.config.max_source_positions
        features = torch.randn(model.config.num_mel_bins, COLUMNS_A_FRAME * frames, generator=generator)
        return Example([0] * frames, decoder_ids=text, media=features)
    config = vision_config(model)
    size = (config.image_size,) * 2 if isinstance(config.image_size, int) else config.image_size
    return image_example(
        model, torch.randn(config.num_channels, *size, generator=generator), decoder_ids=text
    )
