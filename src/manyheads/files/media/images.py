"""An image as a viewer shows it."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from manyheads.errors import ManyheadsError
from manyheads.files.extras import import_extra
from manyheads.files.media.items import MediaItem
from manyheads.files.notes import add_note

# Far more than a model reads, even of a small crop. A larger photo is halved until it has no more.
_MOST_PIXELS = 2**24
_BITS_PER_SAMPLE = 258  # TIFF's tags
_SAMPLE_FORMAT = 339


def read_image(item: MediaItem, notes: list[str] | None = None) -> Any:
    """A PIL image in 8-bit RGB: upright, and on white where it is transparent."""
    pillow = import_extra("PIL.Image", "images", "media")
    try:
        image = _open(pillow, item.content) if isinstance(item.content, Path) else item.content
        image = image if isinstance(image, pillow.Image) else pillow.fromarray(image)
        tags = dict(getattr(image, "tag_v2", {}))
        image = import_extra("PIL.ImageOps", "images", "media").exif_transpose(image)
    except (OSError, EOFError, TypeError, ValueError, AttributeError, pillow.DecompressionBombError) as error:
        raise ManyheadsError(f"{item.name} cannot be read as an image ({error}); leave it out") from error
    if image.mode[0] in "IF" or tags.get(_BITS_PER_SAMPLE) == (16, 16, 16):
        image = pillow.fromarray(_eight_bits(np.asarray(image), tags, notes))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _open(pillow: Any, path: Path) -> Any:
    import_extra("pillow_heif", "images", "media").register_heif_opener()
    # Pillow refuses twice this many pixels. Its own limit is below a phone's 200 megapixels.
    limit, pillow.MAX_IMAGE_PIXELS = pillow.MAX_IMAGE_PIXELS, 2**27
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(path) as image:
            halvings = math.ceil(math.log(image.width * image.height / _MOST_PIXELS, 4))
            if halvings > 0:  # A JPEG is then decoded at the smaller size, and never held whole.
                image.thumbnail([side >> halvings for side in image.size], pillow.BOX, reducing_gap=1)
            image.load()
            return image
    finally:
        pillow.MAX_IMAGE_PIXELS = limit


def _eight_bits(values: Any, tags: dict[int, Any], notes: list[str] | None) -> Any:
    """Cameras and scanners often fill only the low 8 or 12 of a pixel's 16 or 32 bits, which would look black."""
    if values.dtype == np.int32 and tags and tags.get(_SAMPLE_FORMAT, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow takes every 32-bit number as signed.
    fractions = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
    values -= min(0, values.min())
    if fractions and values.max() <= 1:
        return np.rint(values * 255).astype(np.uint8)
    if values.ndim == 3:
        values *= 256  # Of a 16-bit colour, Pillow keeps the high byte.
    bits = max(8, 4 * math.ceil(int(values.max()).bit_length() / 4))
    add_note(notes, f"Images of more than 8 bits a pixel were read with {2**bits - 1:,} as white.")
    return (values / 2 ** (bits - 8)).astype(np.uint8)
