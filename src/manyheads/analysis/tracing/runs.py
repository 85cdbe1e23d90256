"""The clean and the corrupted runs of a task, from which every run of a circuit starts."""

import math
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.tracing.task import Metric, PromptBatch, continuations, group_prompts
from manyheads.compute.memory import require_memory
from manyheads.data.prompts import TokenizedPrompt
from manyheads.models.hooks.graph import Decoder, take

_BATCH_BYTES = 2**30
_BATCH_PROMPTS = 16
_KEPT_BYTES = 2**29


class PairedRuns:
    """A batch's clean and corrupted runs, kept from the first position at which they differ."""

    def __init__(self, decoder: Decoder, task: PromptBatch) -> None:
        self.decoder = decoder
        self.task = task
        positions, self.reads = task.window([prompt.shared_prefix for prompt in task.prompts])
        counterparts = take(task.alignment(decoder.blocks[0].layer), positions)
        clean, self.clean_values = decoder.record(task.run)
        corrupt, self.corrupt_values = decoder.record(task.corrupted().run)
        self.contexts = [context and context.at(positions) for context in clean.contexts]
        self.corrupt = [activations.at(counterparts) for activations in corrupt.activations]
        self.clean_final_stream = take(clean.final_stream, positions)
        self.corrupt_final_stream = take(corrupt.final_stream, counterparts)
        clean_embedding = take(clean.activations[0].stream, positions)
        self.embedding_change = clean_embedding.float() - self.corrupt[0].stream.float()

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
        windows = [task.window([prompt.shared_prefix for prompt in task.prompts])[0] for task in self._tasks]
        require_memory(
            bytes_per_token * max(window.numel() for window in windows),
            hooked.device,
            "scoring the edges",
            "use prompts with fewer tokens after their first difference",
        )
        tokens = sum(task.batch.ids.numel() for task in self._tasks)
        self._keeps = 16 * hooked.d_model * len(hooked.layers) * tokens <= _KEPT_BYTES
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

    def values(self) -> tuple[Tensor, Tensor]:
        """The clean and the corrupted metric of each prompt, in the order of the batches."""
        pairs = [(batch.clean_values, batch.corrupt_values) for batch in self]
        clean, corrupt = (torch.cat(values).cpu().double() for values in zip(*pairs, strict=True))
        return clean, corrupt
