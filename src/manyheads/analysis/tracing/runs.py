"""The clean and the corrupted runs of a task, from which every run of a circuit starts."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.tracing.task import Metric, PromptBatch, continuations, group_prompts
from manyheads.data.prompts import TokenizedPrompt
from manyheads.models.hooks.graph import Decoder, take
from manyheads.models.layers import text_config

_BATCH_BYTES = 2**30
_BATCH_PROMPTS = 16
_KEPT_BYTES = 2**28


class PairedRuns:
    """A batch's clean and corrupted runs, kept from the first position at which they differ."""

    def __init__(self, decoder: Decoder, task: PromptBatch) -> None:
        self.decoder = decoder
        self.task = task
        positions, self.reads = task.tail()
        counterparts = take(task.alignment(decoder.blocks[0].layer), positions)
        clean, self.clean_values = decoder.record(task.run, positions)
        corrupt, self.corrupt_values = decoder.record(task.corrupted().run, counterparts, contexts=False)
        self.contexts = clean.contexts
        self.corrupt = corrupt.activations
        self.clean_final_stream = clean.final_stream
        self.corrupt_final_stream = corrupt.final_stream
        self.embedding_change = clean.activations[0].stream.float() - self.corrupt[0].stream.float()

    def metric(self, final_stream: Float[Tensor, "reads d_model"]) -> Float[Tensor, " prompts"]:
        return self.task.metric(self.decoder.logits(final_stream, self.task.columns))


class Runs:
    """The paired runs of some prompts, by batch. They are kept if they are small, and otherwise made again."""

    def __init__(
        self,
        decoder: Decoder,
        prompts: Sequence[TokenizedPrompt],
        metric: Metric | None,
        bytes_per_token: int,
    ) -> None:
        """`bytes_per_token` is what the caller will need for each token from the first difference on."""
        hooked = decoder.hooked
        self.prompts = len(prompts)
        self._decoder = decoder
        changed = [
            len(prompt.example) - prompt.shared_prefix + len(ending)
            for prompt in prompts
            for ending in continuations(prompt)
        ]
        # Batches of about equal size, since each is also a step of the refinement.
        batches = max(
            math.ceil(sum(changed) * bytes_per_token / _BATCH_BYTES), len(prompts) // _BATCH_PROMPTS
        )
        groups = group_prompts(
            hooked, prompts, changed_tokens=math.ceil(sum(changed) / batches) + max(changed)
        )
        self._tasks = [PromptBatch(hooked, [prompts[index] for index in group], metric) for group in groups]
        recorded = [_recorded_bytes(task) for task in self._tasks]
        self._keeps = sum(recorded) <= _KEPT_BYTES
        # A backward pass holds as much again as the record, in copies of its keys, values and masks.
        self.working_bytes = max(
            2 * record + bytes_per_token * task.tail().positions.numel() + _attention_bytes(task)
            for task, record in zip(self._tasks, recorded, strict=True)
        )
        self.kept_bytes = sum(recorded) if self._keeps else 0
        self._kept: dict[int, PairedRuns] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: int) -> PairedRuns:
        runs = self._kept.get(index) or PairedRuns(self._decoder, self._tasks[index])
        if self._keeps:
            self._kept[index] = runs
        return runs

    def __iter__(self) -> Iterator[PairedRuns]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def values(self) -> tuple[Tensor, Tensor]:
        """The clean and the corrupted metric of each prompt, in the order of the batches."""
        pairs = [(batch.clean_values, batch.corrupt_values) for batch in self]
        clean, corrupt = (torch.cat(values).cpu().double() for values in zip(*pairs, strict=True))
        return clean, corrupt


def _recorded_bytes(task: PromptBatch) -> int:
    """Each layer's keys and values at all positions, and four vectors and a row of the mask at each changed one."""
    hooked = task.hooked
    tokens, changed = task.batch.ids.numel(), task.tail().positions.numel()
    keys = sum(len(layer.head_ids) * layer.d_head for layer in hooked.layers)
    by_position = 4 * hooked.d_model + task.batch.ids.shape[1]
    return 4 * (2 * keys * tokens + len(hooked.layers) * changed * by_position)


def _attention_bytes(task: PromptBatch) -> int:
    """A few copies of one layer's mask, or of its patterns where the model's attention forms them."""
    hooked = task.hooked
    length = task.batch.ids.shape[1]
    squares = task.batch.ids.numel() * length
    layer = hooked.layers[0]
    unfusable = layer.declared(layer.traits.softcap), layer.declared(layer.traits.sinks)
    if text_config(hooked.model)._attn_implementation != "eager" and all(part is None for part in unfusable):
        return 8 * squares
    # The backward pass then keeps every layer's patterns at the changed positions too.
    most_heads = max(len(layer.head_ids) for layer in hooked.layers)
    return 12 * (most_heads * squares + len(hooked.heads) * task.tail().positions.numel() * length)
