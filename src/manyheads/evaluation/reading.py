"""A causal model reads a long text through its own cache, a chunk at a time, so memory grows in line with the text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.models.generation import Reading, greedy_continuations
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.progress import track

_MOST_SCORES = 2**25  # of one head in one call, where the model builds a mask or attends eagerly
_REPLIES_AT_ONCE = 8


def chunks(tokens: int) -> list[slice]:
    size = max(1, min(BATCH_TOKENS, _MOST_SCORES // tokens))
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def read_long(hooked: HookedModel, ids: Sequence[int]) -> Reading:
    """Only the last token's logits are computed."""
    reading = Reading(hooked, {}, torch.empty(0))
    with hooked.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
        for chunk in chunks(len(ids)):
            reading.feed(torch.tensor([ids[chunk]]))
    return reading


def next_logits(hooked: HookedModel, ids: Sequence[int]) -> Iterator[Float[Tensor, "chunk vocabulary"]]:
    """The logits after each token."""
    reading = Reading(hooked, {}, torch.empty(0))
    for chunk in chunks(len(ids)):
        yield reading.feed(torch.tensor([ids[chunk]]))[0].to(hooked.device)


@dataclass(frozen=True)
class LongPass:
    """What a model gave its unembedding on one text. That brings its logits back, from a small part of their room."""

    hooked: HookedModel
    ids: Sequence[int]
    streams: list[Tensor]  # for each chunk. The last token predicts nothing, and is not read

    @classmethod
    def of(cls, hooked: HookedModel, ids: Sequence[int]) -> "LongPass":
        streams: list[Tensor] = []
        unembedding = hooked.model.get_output_embeddings()
        with unembedding.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])):
            read_long(hooked, ids[:-1])
        return cls(hooked, ids, streams)

    def logits(self) -> Iterator[Float[Tensor, "chunk vocabulary"]]:
        return map(self._unembedded, self.streams)

    def _unembedded(self, stream: Tensor) -> Tensor:
        # A pass over one token, so that the model's own code scales and caps the logits.
        model, device = self.hooked.model, self.hooked.device
        with model.get_output_embeddings().register_forward_pre_hook(lambda *_: stream):
            return model(input_ids=torch.tensor([self.ids[:1]], device=device))[0][0].float().to(device)


def greedy_replies(hooked: HookedModel, prompts: Sequence[Sequence[int]], most: Sequence[int]) -> list[str]:
    """Each prompt's greedy reply, of at most its own number of tokens. Short prompts share a batch."""
    replies: dict[int, list[int]] = {}
    short = []
    for index in track(sorted(range(len(prompts)), key=lambda index: len(prompts[index])), "Answering"):
        if len(prompts[index]) + most[index] <= min(BATCH_TOKENS, hooked.context // 2):
            short.append(index)
        else:
            room = hooked.context - len(prompts[index]) + 1
            [replies[index]] = read_long(hooked, prompts[index]).greedy(min(most[index], room))
    for start in track(range(0, len(short), _REPLIES_AT_ONCE), "Answering"):
        rows = short[start : start + _REPLIES_AT_ONCE]
        written = greedy_continuations(hooked, [prompts[row] for row in rows], max(most[row] for row in rows))
        replies |= {row: ids[: most[row]] for row, ids in zip(rows, written, strict=True)}
    return [hooked.tokenizer.decode(replies[index]) for index in range(len(prompts))]
