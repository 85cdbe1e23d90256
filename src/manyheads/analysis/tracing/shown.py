"""Tokens and attention patterns that show a reader what a trace was measured on."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from manyheads.data.prompts import TokenizedPrompt
from manyheads.models.batch import Example
from manyheads.models.hooks.attention import AttentionInputs
from manyheads.models.hooks.sites import add_attention_hook
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel

_MOST_PROMPTS = 6
_MOST_IN_A_LABEL = 2
_MOST_QUERIES = 48  # of a longer prompt, the last ones
_MOST_WEIGHTS = 2_000_000  # beyond the first prompt, so that the page stays small


@dataclass(frozen=True)
class ShownText:
    tokens: list[str]
    corrupted: bool
    patterns: NDArray[np.uint8]  # [heads, the last queries, key], in 255ths


def show_prompts(
    hooked: HookedModel, prompts: Sequence[TokenizedPrompt], heads: Sequence[str]
) -> list[ShownText]:
    """The first few prompts, each followed by its corrupted form."""
    shown: list[ShownText] = []
    for prompt in prompts[: _MOST_PROMPTS if heads else 0]:
        if sum(text.patterns.size for text in shown) > _MOST_WEIGHTS:
            break
        for form in (prompt, prompt.corrupt or prompt):
            patterns = _patterns(hooked, form.example, heads)
            shown.append(ShownText(_labels(hooked, form.example.ids), form is not prompt, patterns))
    return shown


def place_label(hooked: HookedModel, prompts: Sequence[TokenizedPrompt], place: Sequence[int | None]) -> str:
    """The token that the prompts have at these positions, or the commonest ones, as in ` John| Mary|…`."""
    pairs = zip(prompts, place, strict=True)
    counts = Counter(prompt.example.ids[position] for prompt, position in pairs if position is not None)
    labels = _labels(hooked, [token for token, _ in counts.most_common(_MOST_IN_A_LABEL)])
    return "|".join([*labels, "…"] if len(counts) > len(labels) else labels)


def start_token(
    hooked: HookedModel, prompts: Sequence[TokenizedPrompt], special: Collection[int]
) -> str | None:
    """The special token with which the prompts start, if they have one."""
    place = [0 if prompt.example.ids[0] in special else None for prompt in prompts]
    return place_label(hooked, prompts, place) or None


def _labels(hooked: HookedModel, tokens: Iterable[int]) -> list[str]:
    # A token that is a part of a character decodes to the replacement character.
    return [hooked.tokenizer.decode([token]).replace("\ufffd", "·") for token in tokens]


def _patterns(hooked: HookedModel, example: Example, heads: Sequence[str]) -> NDArray[np.uint8]:
    """Only the shown rows are formed, since a long prompt's whole patterns would fill the memory."""
    shown = torch.arange(len(example), device=hooked.device)[-_MOST_QUERIES:]
    patterns = np.zeros((len(heads), len(shown), len(example)), np.uint8)

    def keep(layer: Layer, inputs: AttentionInputs) -> None:
        pattern = inputs.scoring.of_queries(shown, len(example)).pattern(
            inputs.query[:, :, shown], inputs.key
        )
        levels = (pattern[0] * 255).round().to("cpu", torch.uint8)
        for head, own in zip(map(str, layer.heads), levels, strict=True):
            if head in heads:
                patterns[heads.index(head)] = own.numpy()

    with add_attention_hook(hooked.layers, keep):
        hooked.run(hooked.batches([example])[0])
    return patterns
