"""What a speech model writes down, and the heads that its word timestamps are read from."""

from collections.abc import Sequence
from typing import Any

from manyheads.heads import HeadId
from manyheads.models.batch import Example
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel

_PROMPT_TOKENS = 4  # the start, the language, the task, and the mark for no timestamps
_LONGEST_TRANSCRIPT = 160  # tokens; fast speech has about 130 in 30 seconds


def transcribe(hooked: HookedModel, example: Example) -> list[int]:
    """The greedy transcript, from the decoder's start token to its end token."""
    assert example.media is not None
    model = hooked.model
    written = model.generate(
        example.media[None].to(model.device, model.dtype),
        max_length=min(
            _PROMPT_TOKENS + _LONGEST_TRANSCRIPT, model.config.max_target_positions - _PROMPT_TOKENS
        ),
        num_beams=1,
        return_timestamps=False,
        force_unique_generate_call=True,  # or the tokens before and after the words would be cut off
    )
    return written[0].tolist()


def timestamp_heads(model: Any, layers: Sequence[Layer]) -> list[HeadId]:
    """A generation config lists them by layer, and by their place among the layer's present heads."""
    listed = getattr(getattr(model, "generation_config", None), "alignment_heads", None) or []
    places = {tuple(entry) for entry in listed}
    return [
        head
        for layer in layers
        for place, head in enumerate(layer.heads)
        if layer.stack == "cross" and (layer.index, place) in places
    ]


def list_timestamp_heads(model: Any, layers: Sequence[Layer], heads: Sequence[HeadId]) -> None:
    """Write the places that these heads have now. Without any, transformers refuses to give word timestamps."""
    places = [
        [layer.index, layer.heads.index(head)] for layer in layers for head in heads if head in layer.heads
    ]
    if places:
        model.generation_config.alignment_heads = places
    else:
        del model.generation_config.alignment_heads
