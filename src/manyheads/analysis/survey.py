"""All that `inspect` learned about a model, as plain data that no longer holds the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyheads.analysis.census import Measurements
from manyheads.analysis.shown import ShownText
from manyheads.heads import HeadId


@dataclass(frozen=True)
class LayerOutline:
    name: str
    stack: str
    heads: list[HeadId]
    kv_of_head: tuple[int, ...]
    causal: bool


@dataclass(frozen=True)
class Inspection:
    model: str
    kind: str
    config: dict[str, Any]
    layers: list[LayerOutline]
    tokens: int  # of text measured
    built_in_text: bool
    measured: Measurements
    texts: list[tuple[ShownText, dict[str, NDArray[np.uint8]]]]

    @property
    def heads(self) -> list[HeadId]:
        return [head for layer in self.layers for head in layer.heads]
