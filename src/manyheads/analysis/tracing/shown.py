"""Tokens and attention patterns that show a reader what a trace was measured on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manyheads.data.prompts import TokenizedPrompt
from manyheads.models.batch import Example
from manyheads.models.hooks.sites import add_hook
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel

_MOST_PROMPTS = 6
_MOST_QUERIES = 48  # of a longer prompt, the last ones
_MOST_WEIGHTS = 2_000_000  # beyond the first prompt, so that the page stays small


@dataclass(frozen=True)
class ShownText:
    tokens: list[str]
    corrupted: bool
    patterns: dict[str, bytes]  # by head: [the last queries, key], in 255ths


def show_prompts(
    hooked: HookedModel, prompts: Sequence[TokenizedPrompt], heads: Collection[str]
) -> list[ShownText]:
    """The first few prompts, each followed by its corrupted form."""
    shown: list[ShownText] = []
    for prompt in prompts[:_MOST_PROMPTS]:
        if sum(len(pattern) for text in shown for pattern in text.patterns.values()) > _MOST_WEIGHTS:
            break
        for form in (prompt, prompt.corrupt or prompt):
            patterns = _patterns(hooked, form.example, heads)
            shown.append(ShownText(_labels(hooked, form.example), form is not prompt, patterns))
    return shown


def position_labels(hooked: HookedModel, prompts: Sequence[TokenizedPrompt]) -> list[str]:
    """The tokens of the longest prompt that can be patched, which stand for those of the others."""
    return _labels(hooked, max((prompt.example for prompt in prompts if prompt.corrupt), key=len))


def _labels(hooked: HookedModel, example: Example) -> list[str]:
    # A token that is a part of a character decodes to the replacement character.
    return [hooked.tokenizer.decode([token]).replace("\ufffd", "·") for token in example.ids]


def _patterns(hooked: HookedModel, example: Example, heads: Collection[str]) -> dict[str, bytes]:
    patterns = {}

    def keep(layer: Layer, pattern: Tensor) -> None:
        levels = (pattern[0, :, -_MOST_QUERIES:] * 255).round().to("cpu", torch.uint8)
        for head, own in zip(map(str, layer.heads), levels, strict=True):
            if head in heads:
                patterns[head] = own.numpy().tobytes()

    with add_hook(hooked.layers, "pattern", keep):
        hooked.run(hooked.batches([example])[0])
    return patterns
