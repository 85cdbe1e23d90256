"""Each head's part in preferring a right answer to a wrong one: directly, and by patching (Wang et al. 2022)."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import attrgetter

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.analysis.reduction import batched, by_head, require_heads
from manyheads.analysis.sweep import Trial, sweep
from manyheads.data.prompts import TokenizedPrompt, agreement
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId
from manyheads.models.batch import Batch
from manyheads.models.hooks.sites import add_hook, recording
from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel, require_finite
from manyheads.models.weights.norms import Norm, Streams, output_norm
from manyheads.models.weights.views import matrix_of, require_weights
from manyheads.progress import track

_ENCODER_HEADS = "Encoder heads reach the logits only through cross-attention, so they have no direct effect."
_POST_NORM = (
    "Direct effects are approximate here: they pass every later norm with its divisor held fixed, and the "
    "task head by its gradient."
)


@dataclass(frozen=True)
class Effects:
    """Means over the prompts, in logits. A head is absent where its effect cannot be measured."""

    logit_difference: float
    accuracy: float
    corrupt_logit_difference: float | None
    direct: dict[HeadId, float]
    patched: dict[HeadId, float]
    notes: list[str]


def trace_effects(hooked: HookedModel, prompts: Sequence[TokenizedPrompt]) -> Effects:
    require_heads(hooked)
    corruptible = [prompt for prompt in prompts if prompt.corrupt]
    notes = []
    try:
        require_weights(hooked, "a direct effect")
    except ManyheadsError as error:
        if not corruptible:
            raise
        notes.append(f"Only patching was measured: {error}.")
    readable = not notes
    totals: dict[Layer, Tensor] = {}
    differences = []
    for batch, rows in track(batched(hooked, prompts, attrgetter("example")).items(), "Direct effects"):
        if readable:
            found, effects = direct_effects(hooked, batch, rows)
            totals |= {layer: totals.get(layer, 0) + effect.sum(0) for layer, effect in effects.items()}
        else:
            found = logit_differences(hooked, batch, rows)
        differences += found.tolist()
    if readable and hooked.has_decoder:
        notes.append(_ENCODER_HEADS)
    if readable and not hooked.layers[-1].pre_norm:
        notes.append(_POST_NORM)
    patched, corrupt_difference = _patch_effects(hooked, corruptible) if corruptible else ({}, None)
    return Effects(
        sum(differences) / len(prompts),
        sum(difference > 0 for difference in differences) / len(prompts),
        corrupt_difference,
        by_head({layer: total / len(prompts) for layer, total in totals.items()}),
        patched,
        notes,
    )


def logit_differences(
    hooked: HookedModel, batch: Batch, prompts: Sequence[TokenizedPrompt]
) -> Float[Tensor, " batch"]:
    rows = range(len(prompts))
    positions = None
    if hooked.kind in LANGUAGE_MODELS:
        positions = torch.zeros_like(batch.queries(hooked.layers[-1])[1], device=hooked.device)
        positions[rows, [prompt.position for prompt in prompts]] = True
    logits = hooked.outputs(batch, positions)
    right = logits[rows, [prompt.answer for prompt in prompts]]
    return right - logits[rows, [prompt.wrong for prompt in prompts]]


def direct_effects(
    hooked: HookedModel, batch: Batch, prompts: Sequence[TokenizedPrompt]
) -> tuple[Float[Tensor, " batch"], dict[Layer, Float[Tensor, "batch heads"]]]:
    """The logit differences, and what each head adds to them along the residual stream alone."""
    streams = Streams(hooked)
    stream_norms = streams.norms[hooked.has_decoder]
    layers = [layer for layer in hooked.live_layers if layer.in_decoder == hooked.has_decoder]
    divisors: dict[Norm, Tensor] = {}
    final_stream: list[Tensor] = []

    def keep_divisor(norm: Norm, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        divisors[norm] = norm.divisor(inputs[0]).view(len(prompts), -1, 1)

    def start_graph(_: nn.Module, __: object, output: Tensor) -> Tensor:
        final_stream.append(output.detach().requires_grad_())
        return final_stream[0]

    # The gradient through the task head alone serves every family: it is the unembedding, wherever that is linear.
    with ExitStack() as hooks, torch.enable_grad(), recording(layers, "z") as outputs:
        for norm in (*stream_norms, *map(output_norm, layers)):
            if norm.module is not None:
                hooks.enter_context(norm.module.register_forward_pre_hook(partial(keep_divisor, norm)))
        last_module = streams.end(hooked.has_decoder).norm.module or hooked.layers[-1].block
        hooks.enter_context(last_module.register_forward_hook(start_graph))
        differences = logit_differences(hooked, batch, prompts)
        direction = torch.autograd.grad(differences.sum(), final_stream[0])[0].float()

    effects = {}
    direction = direction.view(len(prompts), -1, hooked.d_model)
    for layer in reversed(layers):
        while len(stream_norms) > streams.depth(layer):
            norm = stream_norms[-1]
            stream_norms = stream_norms[:-1]
            direction = norm.folded(direction) / divisors[norm].to(direction.device)
        direction = direction.to(layer.device)
        norm = output_norm(layer)
        at_z = (norm.folded(direction) / divisors.get(norm, 1)) @ matrix_of(layer.out).float().T
        effects[layer] = (at_z.view_as(outputs[layer]) * outputs[layer]).sum((1, 3))
        require_finite(effects[layer], "direct effects")
    return differences.detach(), effects


def _patch_effects(
    hooked: HookedModel, prompts: Sequence[TokenizedPrompt]
) -> tuple[dict[HeadId, float], float]:
    """What each head's patch takes from the logit difference, and the corrupted prompts' own difference."""
    batches = batched(hooked, prompts, attrgetter("example"))
    corrupt_differences = []

    def prepare(batch: Batch) -> Trial:
        rows = batches[batch]
        clean = logit_differences(hooked, batch, rows)
        aligned: dict[Layer, list[Tensor]] = {layer: [] for layer in hooked.live_layers}
        remaining = iter(rows)
        for corrupt_batch in hooked.batches([(row.corrupt or row).example for row in rows]):
            part = list(islice(remaining, len(corrupt_batch.examples)))
            with recording(hooked.layers, "z") as outputs:
                found = logit_differences(hooked, corrupt_batch, [row.corrupt or row for row in part])
            corrupt_differences.extend(found.tolist())
            for layer, z in outputs.items():
                aligned[layer] += [_aligned(layer, batch, z[index], row) for index, row in enumerate(part)]
        patches = {layer: torch.stack(z_rows) for layer, z_rows in aligned.items()}

        def trial(layer: Layer, head: HeadId) -> float:
            chosen = torch.tensor([other == head for other in layer.heads], device=layer.device)[:, None]
            with add_hook([layer], "z", lambda _, z: torch.where(chosen, patches[layer], z)):
                return (clean - logit_differences(hooked, batch, rows)).sum().item()

        return trial

    totals = sweep(hooked, list(batches), "Patching", prepare)
    means = {head: total / len(prompts) for head, total in totals.items()}
    return means, sum(corrupt_differences) / len(prompts)


def _aligned(layer: Layer, batch: Batch, z: Tensor, prompt: TokenizedPrompt) -> Tensor:
    """A corrupted row at the clean row's positions: from the start while the two agree, and then from the end."""
    clean, corrupt = prompt.example, (prompt.corrupt or prompt).example
    indices = torch.arange(batch.queries(layer)[0].shape[1])
    if layer.in_decoder and clean.decoder_ids:
        return z[indices.clamp(max=len(clean.decoder_ids) - 1)]
    prefix = min(agreement(clean.ids, corrupt.ids), len(clean) - 1, len(corrupt) - 1)
    from_the_end = (indices + len(corrupt) - len(clean)).clamp(prefix, len(corrupt) - 1)
    return z[torch.where(indices < prefix, indices, from_the_end)]
