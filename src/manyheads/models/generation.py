"""Text that a model writes itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from manyheads.models.batch import Example
from manyheads.models.model import HookedModel, require_finite
from manyheads.progress import track

_LONGEST_TARGET = 48
_BATCH_TOKENS = 4096


def own_targets(hooked: HookedModel, examples: Sequence[Example]) -> list[Example]:
    """Give each example without a target the encoder-decoder's own greedy output as one."""
    ends = hooked.model.generation_config.eos_token_id
    ends = set(ends) if isinstance(ends, list) else {ends}
    start = hooked.decoder_start_id
    lacking = sorted((example for example in examples if example.targets is None), key=len)
    written: list[list[int]] = []
    for batch in track(hooked.batches(lacking, _BATCH_TOKENS), "Writing targets"):
        written += hooked.model.generate(
            input_ids=batch.ids,
            attention_mask=batch.mask.long(),
            decoder_start_token_id=start,
            max_new_tokens=min(_LONGEST_TARGET, 2 * batch.ids.shape[1], hooked.context - 1),
            min_length=0,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
        )[:, 1:].tolist()
    finished = {}
    for example, row in zip(lacking, written, strict=True):
        row = row[: 2 * len(example)]  # whatever else shared its batch
        targets = row[: next((index + 1 for index, token in enumerate(row) if token in ends), len(row))]
        finished[id(example)] = replace(example, decoder_ids=[start, *targets[:-1]], targets=targets)
    return [finished.get(id(example), example) for example in examples]


class _ReservedLayer(DynamicLayer):
    """A cache layer that neither copies at every step, as the dynamic one does, nor reads its empty part, as the
    static one does."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not start:
            self.lazy_initialization(keys, values)
            self._room = keys.new_empty(2, *keys.shape[:2], self._capacity, keys.shape[3])
        self._room[0, :, :, start:end], self._room[1, :, :, start:end] = keys, values
        self.keys, self.values = self._room[:, :, :, :end]
        return self.keys, self.values


def sampled_text(
    hooked: HookedModel, openings: Sequence[Sequence[int]], draws: Float[Tensor, "rows length"]
) -> list[list[int]]:
    """Continue each opening from a causal model's own distribution, with one uniform draw for each token."""
    length = draws.shape[1]
    written = torch.zeros(len(openings), length, dtype=torch.long)
    given = torch.zeros_like(written, dtype=torch.bool)
    for row, opening in enumerate(openings):
        written[row, : len(opening)] = torch.tensor(opening[:length])
        given[row, : len(opening)] = True
    cache = Cache(layers=[_ReservedLayer(length) for _ in hooked.layers])
    carried = {hooked.cache_argument: cache}
    for index in track(range(1, length), "Sampling text"):
        step = written[:, index - 1 : index].to(hooked.device)
        logits = hooked.model(input_ids=step, use_cache=True, **carried)[0][:, -1].float()
        require_finite(logits, "outputs")
        drawn = draw_from(logits.softmax(-1), draws[:, index])[:, 0].cpu()
        written[:, index] = torch.where(given[:, index], written[:, index], drawn)
    return written.tolist()


def draw_from(probabilities: Float[Tensor, "rows classes"], draws: Float[Tensor, " rows"]) -> Tensor:
    """One index for each row, as a column. `torch.multinomial` is many times slower on a large vocabulary."""
    cumulative = probabilities.cumsum(-1)
    heights = draws[:, None].to(cumulative.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, heights).clamp(max=cumulative.shape[1] - 1)
