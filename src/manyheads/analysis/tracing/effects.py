"""Each head's part in preferring a right answer to a wrong one: directly, and by patching (Wang et al. 2022)."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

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


@dataclass(frozen=True)
class Effects:
    """Means over the prompts, in logits. A head is absent where its effect cannot be measured."""

    logit_difference: float
    accuracy: float
    corrupt_logit_difference: float | None
    direct: dict[HeadId, float]
    patched: dict[HeadId, float]
    notes: list[str]


def trace_effects(hooked: HookedModel, questions: Sequence[TokenizedPrompt]) -> Effects:
    require_heads(hooked)
    corruptible = [question for question in questions if question.corrupt]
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
    for batch, asked in track(
        batched(hooked, questions, lambda each: each.example).items(), "Direct effects"
    ):
        found, effects = (
            direct_effects(hooked, batch, asked)
            if readable
            else (logit_differences(hooked, batch, asked), {})
        )
        differences += found.tolist()
        totals |= {layer: totals.get(layer, 0) + effect.sum(0) for layer, effect in effects.items()}
    if readable and hooked.has_decoder:
        notes.append(
            "Encoder heads reach the logits only through cross-attention, so they have no direct effect."
        )
    if readable and not hooked.layers[-1].pre_norm:
        notes.append(
            "Direct effects are approximate here: they pass every later norm with its divisor held fixed, and the "
            "task head by its gradient."
        )
    patched, corrupt_difference = _patch_effects(hooked, corruptible) if corruptible else ({}, None)
    return Effects(
        sum(differences) / len(questions),
        sum(difference > 0 for difference in differences) / len(questions),
        corrupt_difference,
        by_head({layer: total / len(questions) for layer, total in totals.items()}),
        patched,
        notes,
    )


def logit_differences(
    hooked: HookedModel, batch: Batch, questions: Sequence[TokenizedPrompt]
) -> Float[Tensor, " batch"]:
    rows, positions = range(len(questions)), None
    if hooked.kind in LANGUAGE_MODELS:
        positions = torch.zeros_like(batch.queries(hooked.layers[-1])[1], device=hooked.device)
        positions[rows, [question.position for question in questions]] = True
    logits = hooked.outputs(batch, positions)
    return (
        logits[rows, [each.answer for each in questions]] - logits[rows, [each.wrong for each in questions]]
    )


def direct_effects(
    hooked: HookedModel, batch: Batch, questions: Sequence[TokenizedPrompt]
) -> tuple[Float[Tensor, " batch"], dict[Layer, Float[Tensor, "batch heads"]]]:
    """The logit differences, and what each head adds to them along the residual stream alone."""
    streams, side = Streams(hooked), hooked.has_decoder
    layers = [layer for layer in hooked.live_layers if layer.in_decoder == side]
    divisors: dict[Norm, Tensor] = {}
    ends: list[Tensor] = []

    def keep_divisor(norm: Norm, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        divisors[norm] = norm.divisor(inputs[0]).view(len(questions), -1, 1)

    def cut(_: nn.Module, __: object, output: Tensor) -> Tensor:
        ends.append(output.detach().requires_grad_())
        return ends[0]

    # The gradient through the task head alone serves every family: it is the unembedding, wherever that is linear.
    with ExitStack() as hooks, torch.enable_grad(), recording(layers, "z") as outputs:
        for norm in (*streams.norms[side], *map(output_norm, layers)):
            if norm.module is not None:
                hooks.enter_context(norm.module.register_forward_pre_hook(partial(keep_divisor, norm)))
        hooks.enter_context(
            (streams.end(side).norm.module or hooked.layers[-1].block).register_forward_hook(cut)
        )
        differences = logit_differences(hooked, batch, questions)
        reading = torch.autograd.grad(differences.sum(), ends[0])[0].float()

    effects, depth = {}, len(streams.norms[side])
    reading = reading.view(len(questions), -1, hooked.d_model)
    for layer in reversed(layers):
        while depth > streams.depth(layer):
            depth -= 1
            norm = streams.norms[side][depth]
            reading = norm.folded(reading) / divisors[norm].to(reading.device)
        own, reading = output_norm(layer), reading.to(layer.device)
        at_z = (own.folded(reading) / divisors.get(own, 1)) @ matrix_of(layer.out).float().T
        effects[layer] = (at_z.view_as(outputs[layer]) * outputs[layer]).sum((1, 3))
        require_finite(effects[layer], "direct effects")
    return differences.detach(), effects


def _patch_effects(
    hooked: HookedModel, questions: Sequence[TokenizedPrompt]
) -> tuple[dict[HeadId, float], float]:
    """What each head's patch takes from the logit difference, and the corrupted prompts' own difference."""
    asked = batched(hooked, questions, lambda question: question.example)
    corrupt_differences = []

    def prepare(batch: Batch) -> Trial:
        clean = logit_differences(hooked, batch, asked[batch])
        rows: dict[Layer, list[Tensor]] = {layer: [] for layer in hooked.live_layers}
        twins = [question.corrupt or question for question in asked[batch]]
        done = 0
        for corrupt in hooked.batches([twin.example for twin in twins]):
            part = slice(done, done := done + len(corrupt.examples))
            with recording(hooked.layers, "z") as outputs:
                corrupt_differences.extend(logit_differences(hooked, corrupt, twins[part]).tolist())
            for layer, z in outputs.items():
                rows[layer] += [
                    _aligned(layer, batch, *each) for each in zip(z, asked[batch][part], strict=True)
                ]
        patches = {layer: torch.stack(each) for layer, each in rows.items()}

        def trial(layer: Layer, head: HeadId) -> float:
            chosen = torch.tensor([each == head for each in layer.heads], device=layer.device)[:, None]
            with add_hook([layer], "z", lambda _, z: torch.where(chosen, patches[layer], z)):
                return (clean - logit_differences(hooked, batch, asked[batch])).sum().item()

        return trial

    totals = sweep(hooked, list(asked), "Patching", prepare)
    means = {head: total / len(questions) for head, total in totals.items()}
    return means, sum(corrupt_differences) / len(questions)


def _aligned(layer: Layer, batch: Batch, z: Tensor, question: TokenizedPrompt) -> Tensor:
    """A corrupted row at the clean row's positions: from the start while the two agree, and then from the end."""
    clean, corrupt = question.example, (question.corrupt or question).example
    indices = torch.arange(batch.queries(layer)[0].shape[1])
    if layer.in_decoder and clean.decoder_ids:
        return z[indices.clamp(max=len(clean.decoder_ids) - 1)]
    agreeing = min(agreement(clean.ids, corrupt.ids), len(clean) - 1, len(corrupt) - 1)
    from_the_end = (indices + len(corrupt) - len(clean)).clamp(agreeing, len(corrupt) - 1)
    return z[torch.where(indices < agreeing, indices, from_the_end)]
