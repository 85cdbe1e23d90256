"""What the metric loses when one head's or MLP's output comes from the corrupted prompt (Wang et al. 2022).

Activation patching lets all that follows react. Path patching takes two passes. In the first, every other head keeps
its clean output, so the change travels along the stream and through MLPs alone. In the second, the receivers read what
reached them in the first, and all else runs freely.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from manyheads.analysis.tracing.receivers import HEAD_INPUTS, Receivers
from manyheads.analysis.tracing.task import Metric, PromptBatch, group_prompts, node_names
from manyheads.data.prompts import TokenizedPrompt
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.graph import Activations, Block, Decoder, Record, Rerouted, take
from manyheads.models.hooks.replay import Replay, blocks_of
from manyheads.models.hooks.residual import add_mlp_hook, recording_mlps
from manyheads.models.hooks.sites import add_hook, recording
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel, require_finite
from manyheads.progress import track

# One position in each prompt, or None where a prompt lacks it. In place of the list, None is all positions.
Place = Sequence[int | None] | None

# A layer's patches run side by side in one batch of about this many tokens. Larger ones leave the processor's cache.
_TOKENS_AT_ONCE = 1024


@dataclass(frozen=True)
class Patched:
    clean_values: Float[Tensor, " prompts"]
    corrupt_values: Float[Tensor, " prompts"]
    losses: Float[Tensor, "routes nodes prompts places"]


def patch_effects(
    hooked: HookedModel,
    prompts: Sequence[TokenizedPrompt],
    metric: Metric | None,
    places: Sequence[Place],
    routes: Sequence[Receivers | None],
) -> Patched:
    """A route is the receivers of a path patch, or None for an activation patch."""
    decoder = None
    with suppress(ManyheadsError):  # any other model runs whole, under hooks
        decoder = Decoder(hooked, "patching")
    counts = [len(node_names(layer)) for layer in hooked.layers]
    groups = group_prompts(
        hooked, prompts, changed_tokens=_TOKENS_AT_ONCE // max(counts) if decoder else None
    )
    losses = torch.zeros(len(routes), sum(counts), len(prompts), len(places))
    patched = Patched(torch.zeros(len(prompts)), torch.zeros(len(prompts)), losses)

    def steps() -> Iterator[None]:
        for group in groups:
            task = PromptBatch(hooked, [prompts[index] for index in group], metric)
            patcher = _patcher(decoder, task)
            patched.clean_values[group] = patcher.clean_values.cpu()
            patched.corrupt_values[group] = patcher.corrupt_values.cpu()
            for receivers, by_node in zip(routes, losses, strict=True):
                for column, place in enumerate(places):
                    own = place and [place[index] for index in group]
                    for slot, found in zip(
                        by_node.split(counts), patcher.losses(own, receivers), strict=True
                    ):
                        slot[:, group, column] = found.cpu()
                        yield

    for _ in track(steps(), "Patching", total=len(groups) * len(routes) * len(places) * len(counts)):
        pass
    require_finite(losses, "patch effects")
    return patched


def _patcher(decoder: Decoder | None, task: PromptBatch) -> "_ByBlocks | _WholeModel":
    if decoder:
        with suppress(ManyheadsError):  # prompts that reach a rounded far past cannot be recorded
            return _ByBlocks(decoder, task)
    return _WholeModel(task)


def _patched_positions(task: PromptBatch, positions: Tensor, place: Place) -> Bool[Tensor, "rows position"]:
    if place is None:
        return torch.ones_like(positions, dtype=torch.bool)
    wanted = [-1 if place[owner] is None else place[owner] for owner in task.owners]
    return positions == positions.new_tensor(wanted)[:, None]


def _changes_nothing(task: PromptBatch, layer: Layer, place: Place, receivers: Receivers | None) -> bool:
    if not node_names(layer) or (receivers and not receivers.follow(task.hooked, layer)):
        return True
    # In a causal model, the two prompts are the same up to their first difference.
    return place is not None and all(
        position is None or (task.hooked.causal and position < prompt.shared_prefix)
        for prompt, position in zip(task.prompts, place, strict=True)
    )


class _ByBlocks:
    """Runs a layer's patches as one batch, from that layer up and from the first changed position on."""

    def __init__(self, decoder: Decoder, task: PromptBatch) -> None:
        self._decoder = decoder
        self._blocks = decoder.blocks
        self._task = task
        self._tail = task.tail()
        counterparts = take(task.alignment(decoder.blocks[0].layer), self._tail.positions)
        self._clean, self.clean_values = decoder.record(task.run, self._tail.positions)
        self._corrupt, self.corrupt_values = decoder.record(
            task.corrupted().run, counterparts, contexts=False
        )

    def losses(self, place: Place, receivers: Receivers | None) -> Iterator[Tensor]:
        """For each layer, [nodes, prompts]."""
        task = self._task
        starts = None
        if place is not None:
            starts = [
                len(prompt.example) - 1 if position is None else max(prompt.shared_prefix, position)
                for prompt, position in zip(task.prompts, place, strict=True)
            ]
        positions, reads = task.tail(starts, within=self._tail)
        among_recorded = positions - self._tail.positions[:, :1]
        clean, corrupt = self._clean.at(among_recorded), self._corrupt.at(among_recorded)
        patched = _patched_positions(task, positions, place)
        # Each patch also holds a copy of the keys and values of the whole prompt.
        at_once = max(
            1, min(_TOKENS_AT_ONCE // positions.numel(), 32 * _TOKENS_AT_ONCE // task.batch.ids.numel())
        )
        for index, block in enumerate(self._blocks):
            nodes = torch.eye(len(node_names(block.layer)), dtype=torch.bool, device=positions.device)
            if _changes_nothing(task, block.layer, place, receivers):
                yield torch.zeros(len(nodes), len(task.prompts))
                continue
            values: list[Tensor] = []
            for senders in nodes.split(at_once):
                own = clean.activations[index], corrupt.activations[index]
                streams, mlp_output = _after_patches(block, *own, senders, patched)
                if receivers is None:
                    final = self._finished(streams, index + 1, clean, reads, {}, {})
                else:
                    final = self._through(receivers, streams, mlp_output, index, clean, reads)
                values += map(task.metric, self._decoder.logits(final, task.columns))
            yield self.clean_values - torch.stack(values)

    def _through(
        self,
        receivers: Receivers,
        streams: Tensor,
        mlp_output: Tensor,
        sender: int,
        clean: Record,
        reads: tuple[Tensor, Tensor],
    ) -> Tensor:
        """The two passes of a path patch, from the streams after the senders' block and what its MLP computed."""
        rerouted: dict[int, Rerouted] = {}
        mlp_outputs: dict[int, Tensor] = {}
        for index, block in list(enumerate(self._blocks))[sender:]:
            layer = block.layer
            if index > sender:
                inputs = torch.zeros(3, len(layer.head_ids), dtype=torch.bool, device=streams.device)
                for row, site in zip(inputs, HEAD_INPUTS, strict=True):
                    row[receivers.heads.get((layer, site), [])] = True
                if inputs.any():
                    rerouted[index] = Rerouted(streams, inputs)
                if not receivers.follow(self._task.hooked, layer):
                    break
                attended, mlp_output = block.sublayers(streams, clean.activations[index].z)
                streams = attended + mlp_output
            if layer in receivers.mlps:
                mlp_outputs[index] = mlp_output
        if receivers.logits:
            return streams[:, *reads]
        first = min([*rerouted, *mlp_outputs])
        unchanged = clean.activations[first].stream.expand_as(streams)
        return self._finished(unchanged, first, clean, reads, rerouted, mlp_outputs)

    def _finished(
        self,
        streams: Tensor,
        first: int,
        clean: Record,
        reads: tuple[Tensor, Tensor],
        rerouted: dict[int, Rerouted],
        mlp_outputs: dict[int, Tensor],
    ) -> Float[Tensor, "patches reads d_model"]:
        """Run these streams, [patches, rows, position, d_model], through the blocks from `first` on."""
        for index, block in list(enumerate(self._blocks))[first:]:
            z = block.heads(streams, clean.contexts[index], rerouted.get(index))
            if index in mlp_outputs:
                streams = streams + block.attention_output(z) + mlp_outputs[index]
            elif block is self._blocks[-1]:
                # After the last attention, only the positions that are read matter.
                return block.finish(streams[:, *reads], z[:, *reads])
            else:
                streams = block.finish(streams, z)
        return streams[:, *reads]


def _after_patches(
    block: Block,
    clean: Activations,
    corrupt: Activations,
    senders: Bool[Tensor, "patches nodes"],
    patched: Tensor,
) -> tuple[Tensor, Tensor]:
    """For each patch, the stream after the block, and what the MLP computed before any patch of its own output."""
    replaced = senders[:, None, None, :, None] & patched[..., None, None]
    attended, computed = block.sublayers(clean.stream, torch.where(replaced[..., :-1, :], corrupt.z, clean.z))
    return attended + torch.where(replaced[..., -1, :], corrupt.mlp_output, computed), computed


class _WholeModel:
    """Runs each patch as a forward pass of the model, from its block up."""

    def __init__(self, task: PromptBatch) -> None:
        self._task = task
        layers = task.hooked.layers
        with recording(layers, "z") as self._clean_z:
            self.clean_values = task.run()
        with recording(layers, "z") as self._corrupt_z, recording_mlps(layers) as self._corrupt_mlps:
            self.corrupt_values = task.corrupted().run()

    def losses(self, place: Place, receivers: Receivers | None) -> Iterator[Tensor]:
        """For each layer, [nodes, prompts]."""
        task = self._task
        blocks = blocks_of(task.hooked)
        replay = Replay(task.hooked, task.batch)
        for layer in task.hooked.layers:
            nodes = range(len(node_names(layer)))
            if _changes_nothing(task, layer, place, receivers):
                yield torch.zeros(len(nodes), len(task.prompts))
                continue
            while replay.depth < blocks.index(layer.block):
                replay = replay.advanced()
            with replay.resumed():
                runs = [partial(self._patched, layer, node, place) for node in nodes]
                values = [self._through(receivers, run) if receivers else run() for run in runs]
            yield self.clean_values - torch.stack(values)

    def _patched(self, layer: Layer, node: int, place: Place) -> Tensor:
        task = self._task
        alignment = task.alignment(layer)
        positions = torch.arange(alignment.shape[1], device=layer.device).expand_as(alignment)
        patched = _patched_positions(task, positions, place)

        def patch_head(_: Layer, z: Tensor) -> Tensor:
            corrupt = take(self._corrupt_z[layer][:, :, node : node + 1], alignment)
            return torch.where(patched[..., None, None], corrupt, z)

        def patch_mlp(_: Layer, output: Tensor) -> Tensor:
            shape = len(alignment), -1, output.shape[-1]
            corrupt = take(self._corrupt_mlps[layer].view(shape), alignment)
            return torch.where(patched[..., None], corrupt, output.view(shape)).view_as(output)

        is_head = node < len(layer.head_ids)
        with (
            add_hook([layer], "z", patch_head, heads=[node]) if is_head else add_mlp_hook([layer], patch_mlp)
        ):
            return task.run()

    def _through(self, receivers: Receivers, patched_run: Callable[[], Tensor]) -> Tensor:
        """Hooks run in the order in which they were added, so the sender's patch comes after these."""
        arrived: dict[tuple[str, Layer], Tensor] = {}

        def keep(site: str, layer: Layer, tensor: Tensor) -> None:
            arrived[site, layer] = tensor

        def give(site: str, layer: Layer, _: Tensor) -> Tensor:
            return arrived[site, layer]

        def at_receivers(hook: Callable[[str, Layer, Tensor], Tensor | None]) -> ExitStack:
            hooks = ExitStack()
            for (layer, site), heads in receivers.heads.items():
                hooks.enter_context(add_hook([layer], site, partial(hook, site), heads=heads))
            hooks.enter_context(add_mlp_hook(receivers.mlps, partial(hook, "mlp")))
            return hooks

        with (
            add_hook(self._task.hooked.layers, "z", lambda layer, _: self._clean_z[layer]),
            at_receivers(keep),
        ):
            values = patched_run()
        if receivers.logits:
            return values
        with at_receivers(give):
            return self._task.run()
