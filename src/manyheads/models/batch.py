"""Token sequences, singly and padded into a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from manyheads.models.layers import Layer

UNSCORED = -100


class Rating(NamedTuple):
    """How similar people found a pair of texts. Where each text is an example of its own, both carry it."""

    pair: str  # tells the pair from the others
    score: float


@dataclass(frozen=True)
class Example:
    ids: Sequence[int]
    type_ids: Sequence[int] | None = None
    decoder_ids: Sequence[int] | None = None
    targets: Sequence[int] | None = None  # the right token at each output position, or UNSCORED
    label: int | None = None
    positions: Sequence[int] | None = None  # what the model is told, where that is not each token's index
    rating: Rating | None = None
    # An image's pixels or a recording's spectrogram. `ids` then only hold the places of its patches or frames.
    media: Tensor | None = field(default=None, compare=False)
    name: str | None = None  # of that image or recording
    heard: int | None = None  # the frames before the silence that fills a recording up
    transcript: str | None = None  # the user's

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False)
class Batch:
    """Examples padded on the right, so that a token's index is its position."""

    examples: Sequence[Example]
    ids: Int[Tensor, "batch source"]
    mask: Bool[Tensor, "batch source"]
    type_ids: Int[Tensor, "batch source"] | None
    decoder_ids: Int[Tensor, "batch target"] | None
    decoder_mask: Bool[Tensor, "batch target"] | None
    targets: Int[Tensor, "batch position"] | None
    positions: Int[Tensor, "batch source"] | None
    media: Tensor | None = None

    @classmethod
    def of(cls, examples: Sequence[Example], pad_id: int, device: torch.device) -> "Batch":
        def pad(rows: Sequence[Sequence[int] | None], value: int) -> Tensor | None:
            if all(row is None for row in rows):
                return None
            tensors = [torch.tensor(row or [], dtype=torch.long) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=value).to(device)

        def padded_ids(rows: Sequence[Sequence[int] | None]) -> tuple[Tensor | None, Tensor | None]:
            ids = pad(rows, -1)
            return (None, None) if ids is None else (ids.masked_fill(ids < 0, pad_id), ids >= 0)

        ids, mask = padded_ids([example.ids for example in examples])
        assert ids is not None and mask is not None
        type_ids = pad([example.type_ids or [0] * len(example) for example in examples], 0)
        positions = pad([example.positions or range(len(example)) for example in examples], 0)
        media = [example.media for example in examples if example.media is not None]
        return cls(
            examples,
            ids,
            mask,
            type_ids if any(example.type_ids for example in examples) else None,
            *padded_ids([example.decoder_ids for example in examples]),
            pad([example.targets for example in examples], UNSCORED),
            positions if any(example.positions for example in examples) else None,
            torch.stack(media).to(device) if media else None,
        )

    def queries(self, layer: Layer) -> tuple[Int[Tensor, "batch query"], Bool[Tensor, "batch query"]]:
        """The tokens that attend in `layer`, and which of them are not padding."""
        return self._side(layer.in_decoder, layer.device)

    def keys(self, layer: Layer) -> tuple[Int[Tensor, "batch key"], Bool[Tensor, "batch key"]]:
        """The tokens that `layer` attends to, and which of them are not padding."""
        return self._side(layer.stack in ("dec", "text"), layer.device)

    def _side(self, decoder: bool, device: torch.device) -> tuple[Tensor, Tensor]:
        if decoder and self.decoder_ids is not None and self.decoder_mask is not None:
            return self.decoder_ids.to(device), self.decoder_mask.to(device)
        return self.ids.to(device), self.mask.to(device)
