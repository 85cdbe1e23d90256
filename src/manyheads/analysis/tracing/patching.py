"""What the metric loses when one head's or MLP's output comes from the corrupted prompt (activation patching)."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from manyheads.analysis.tracing.task import Metric, PromptBatch, group_prompts, node_names
from manyheads.data.prompts import TokenizedPrompt
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.graph import Activations, Block, Decoder, Record, take
from manyheads.models.hooks.replay import Replay, blocks_of
from manyheads.models.hooks.residual import add_mlp_hook, has_mlp, recording_mlps
from manyheads.models.hooks.sites import add_hook, recording
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel, require_finite
from manyheads.progress import track

# A position, counted back from the end of the prompt, so that -1 is its last token. None is all positions.
Offset = int | None

# A layer's patches run side by side in one batch of about this many tokens. Larger ones leave the processor's cache.
_TOKENS_AT_ONCE = 1024


@dataclass(frozen=True)
class Patched:
    corrupt_values: Float[Tensor, " prompts"]
    effects: dict[str, Float[Tensor, "prompts offsets"]]  # by head or MLP


def patch_effects(
    hooked: HookedModel, prompts: Sequence[TokenizedPrompt], metric: Metric | None, offsets: Sequence[Offset]
) -> Patched:
    decoder = None
    with suppress(ManyheadsError):  # any other model runs whole, under hooks
        decoder = Decoder(hooked, "patching")
    most_nodes = max(len(node_names(layer)) for layer in hooked.layers)
    groups = group_prompts(hooked, prompts, changed_tokens=_TOKENS_AT_ONCE // most_nodes if decoder else None)
    names = [name for layer in hooked.layers for name in node_names(layer)]
    corrupt_values = torch.zeros(len(prompts))
    effects = torch.zeros(len(names), len(prompts), len(offsets))

    def steps() -> Iterator[None]:
        for group in groups:
            task = PromptBatch(hooked, [prompts[index] for index in group], metric)
            patcher = _Shortcut(decoder, task) if decoder else _WholeModel(task)
            corrupt_values[group] = patcher.corrupt_values.cpu()
            for column, offset in enumerate(offsets):
                first_node = 0
                for losses in patcher.losses(offset):
                    effects[first_node : first_node + len(losses), group, column] = losses.cpu()
                    first_node += len(losses)
                    yield

    for _ in track(steps(), "Patching", total=len(groups) * len(offsets) * len(hooked.layers)):
        pass
    require_finite(effects, "patch effects")
    return Patched(corrupt_values, dict(zip(names, effects, strict=True)))


def _patched_positions(task: PromptBatch, positions: Tensor, offset: Offset) -> Bool[Tensor, "rows position"]:
    if offset is None:
        return torch.ones_like(positions, dtype=torch.bool)
    wanted = [len(task.prompts[owner].example) + offset for owner in task.owners]
    return positions == positions.new_tensor(wanted)[:, None]


def _changes_nothing(task: PromptBatch, offset: Offset) -> bool:
    """In a causal model, the two prompts are the same up to their first difference."""
    return offset is not None and all(
        len(prompt.example) + offset < prompt.shared_prefix for prompt in task.prompts
    )


class _Shortcut:
    """Runs a layer's patches as one batch, from that layer up and from the first changed position on."""

    def __init__(self, decoder: Decoder, task: PromptBatch) -> None:
        self._decoder = decoder
        self._task = task
        self._clean, self._clean_values = decoder.record(task.run)
        corrupt, self.corrupt_values = decoder.record(task.corrupted().run)
        self._corrupt = corrupt.activations

    def losses(self, offset: Offset) -> Iterator[Tensor]:
        """For each layer, [nodes, prompts]."""
        task, blocks = self._task, self._decoder.blocks
        if _changes_nothing(task, offset):
            yield from (torch.zeros(len(node_names(block.layer)), len(task.prompts)) for block in blocks)
            return
        starts = [prompt.shared_prefix for prompt in task.prompts]
        if offset is not None:
            starts = [max(prompt.shared_prefix, len(prompt.example) + offset) for prompt in task.prompts]
        positions, reads = task.window(starts)
        clean = self._clean.at(positions)
        counterparts = take(task.alignment(blocks[0].layer), positions)
        patched = _patched_positions(task, positions, offset)
        at_once = max(1, _TOKENS_AT_ONCE // positions.numel())
        for index, block in enumerate(blocks):
            corrupt = self._corrupt[index].at(counterparts)
            streams = _after_each_patch(block, clean.activations[index], corrupt, patched)
            values = [self._finished(part, index + 1, clean, reads) for part in streams.split(at_once)]
            yield self._clean_values - torch.cat(values)

    def _finished(self, streams: Tensor, first: int, clean: Record, reads: tuple[Tensor, Tensor]) -> Tensor:
        """The metric of each of these streams, [patches, rows, position, d_model], after the blocks from `first` on."""
        blocks = self._decoder.blocks
        rows, columns = reads
        for block, context in zip(blocks[first:-1], clean.contexts[first:-1], strict=True):
            streams = block.finish(streams, block.heads(streams, context))
        final = streams[:, rows, columns]
        if first < len(blocks):
            # After the last attention, only the positions that are read matter.
            z = blocks[-1].heads(streams, clean.contexts[-1])
            final = blocks[-1].finish(final, z[:, rows, columns])
        logits = self._decoder.logits(final, self._task.columns)
        return torch.stack([self._task.metric(one_patch) for one_patch in logits])


def _after_each_patch(block: Block, clean: Activations, corrupt: Activations, patched: Tensor) -> Tensor:
    """The stream after the block, once with each head patched and then with the MLP patched."""
    heads = len(block.layer.head_ids)
    mlp_output = torch.where(patched[..., None], corrupt.mlp_output, clean.mlp_output)
    with_mlp_patched = (clean.stream + block.attention_output(clean.z) + mlp_output)[None]
    if not heads:
        return with_mlp_patched
    one_head = torch.eye(heads, dtype=torch.bool, device=patched.device)[:, None, None, :, None]
    z = torch.where(one_head & patched[..., None, None], corrupt.z, clean.z)
    return torch.cat([block.finish(clean.stream, z), with_mlp_patched])


class _WholeModel:
    """Runs each patch as a forward pass of the model, from its block up."""

    def __init__(self, task: PromptBatch) -> None:
        self._task = task
        self._clean_values = task.run()
        layers = task.hooked.layers
        with recording(layers, "z") as self._head_outputs, recording_mlps(layers) as self._mlp_outputs:
            self.corrupt_values = task.corrupted().run()

    def losses(self, offset: Offset) -> Iterator[Tensor]:
        """For each layer, [nodes, prompts]."""
        task = self._task
        blocks = blocks_of(task.hooked)
        replay = Replay(task.hooked, task.batch)
        for layer in task.hooked.layers:
            if not node_names(layer) or (task.hooked.causal and _changes_nothing(task, offset)):
                yield torch.zeros(len(node_names(layer)), len(task.prompts))
                continue
            while replay.depth < blocks.index(layer.block):
                replay = replay.advanced()
            with replay.resumed():
                values = self._patched_values(layer, offset)
            yield self._clean_values - values

    def _patched_values(self, layer: Layer, offset: Offset) -> Tensor:
        task = self._task
        alignment = task.alignment(layer)
        positions = torch.arange(alignment.shape[1], device=layer.device).expand_as(alignment)
        patched = _patched_positions(task, positions, offset)

        def patch_head(head: int, _: Layer, z: Tensor) -> Tensor:
            corrupt = take(self._head_outputs[layer][:, :, head : head + 1], alignment)
            return torch.where(patched[..., None, None], corrupt, z)

        def patch_mlp(_: Layer, output: Tensor) -> Tensor:
            shape = len(alignment), -1, output.shape[-1]
            corrupt = take(self._mlp_outputs[layer].view(shape), alignment)
            return torch.where(patched[..., None], corrupt, output.view(shape)).view_as(output)

        values = []
        for head in range(len(layer.head_ids)):
            with add_hook([layer], "z", partial(patch_head, head), heads=[head]):
                values.append(task.run())
        if has_mlp(layer):
            with add_mlp_hook([layer], patch_mlp):
                values.append(task.run())
        return torch.stack(values)
