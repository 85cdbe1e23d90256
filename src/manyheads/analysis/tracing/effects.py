"""Each head's and MLP's part in a task, prompt by prompt: directly, and by patching (Wang et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from manyheads.analysis.reduction import require_heads
from manyheads.analysis.tracing.direct import attribute
from manyheads.analysis.tracing.patching import patch_effects
from manyheads.analysis.tracing.task import Metric, PromptBatch, group_prompts, metric_name, node_names
from manyheads.data.prompts import TokenizedPrompt
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import require_weights
from manyheads.progress import track

_ENCODER_HEADS = "Encoder heads reach the logits only through cross-attention, so they have no direct effect."
_POST_NORM = (
    "Direct effects are approximate here: they pass every later norm with its divisor held fixed, and the "
    "task head by its gradient."
)
_BY_GRADIENT = (
    "Direct effects pass the metric by its gradient, so they add up only if it is linear in the logits."
)
_NO_GRADIENT = "Only patching was measured: direct effects need a metric that torch can differentiate."


@dataclass
class Effects:
    """Tensors run over the prompts, in their order, with NaN for one that has no corrupted form.

    The mappings go by the name of a head or MLP, which is absent where its effect cannot be measured.
    """

    metric: str
    heads: list[HeadId]
    mlps: list[str]
    values: Tensor
    corrupt_values: Tensor | None = None
    direct_by_prompt: dict[str, Tensor] = field(default_factory=dict)
    patch_by_prompt: dict[str, Tensor] = field(default_factory=dict)
    positions: list[int] = field(default_factory=list)  # counted back from the end: -1 is the last token
    patch_by_position: dict[str, Tensor] = field(default_factory=dict)  # means over the prompts
    notes: list[str] = field(default_factory=list)

    @property
    def direct(self) -> dict[HeadId, float]:
        return self._head_means(self.direct_by_prompt)

    @property
    def patched(self) -> dict[HeadId, float]:
        return self._head_means(self.patch_by_prompt)

    def _head_means(self, by_prompt: dict[str, Tensor]) -> dict[HeadId, float]:
        return {head: by_prompt[str(head)].nanmean().item() for head in self.heads if str(head) in by_prompt}


def trace_effects(
    hooked: HookedModel,
    prompts: Sequence[TokenizedPrompt],
    metric: Metric | None = None,
    *,
    by_position: bool = False,
) -> Effects:
    require_heads(hooked)
    if by_position and hooked.has_decoder:
        raise ManyheadsError(
            "an encoder-decoder has two sequences, so its effects have no one position; leave out --by-position"
        )
    mlps = [name for layer in hooked.layers for name in node_names(layer)[len(layer.head_ids) :]]
    values = torch.zeros(len(prompts), dtype=torch.float64)
    effects = Effects(metric_name(prompts, metric), hooked.heads, mlps, values)
    _add_direct_effects(effects, hooked, prompts, metric)
    if any(prompt.corrupt for prompt in prompts):
        _add_patch_effects(effects, hooked, prompts, metric, by_position)
    elif not effects.direct_by_prompt:
        raise ManyheadsError(
            "direct effects need a metric that torch can differentiate; compute it from the logits in torch, "
            "or add a `corrupt` field for patch effects"
        )
    return effects


def _add_direct_effects(
    effects: Effects, hooked: HookedModel, prompts: Sequence[TokenizedPrompt], metric: Metric | None
) -> None:
    readable = True
    try:
        require_weights(hooked, "a direct effect")
    except ManyheadsError as error:
        if not any(prompt.corrupt for prompt in prompts):
            raise ManyheadsError(f"{error}. Patch effects need no weights: add a `corrupt` field") from None
        effects.notes.append(f"Only patching was measured: {error}.")
        readable = False

    for group in track(group_prompts(hooked, prompts), "Direct effects"):
        task = PromptBatch(hooked, [prompts[index] for index in group], metric)
        values, by_layer = attribute(task) if readable else (task.run(), {})
        effects.values[group] = values.cpu().double()
        for layer, by_node in by_layer.items():
            for name, column in zip(node_names(layer), by_node.cpu().double().T, strict=True):
                effects.direct_by_prompt.setdefault(name, torch.zeros_like(effects.values))[group] = column

    if not readable:
        return
    if not effects.direct_by_prompt:
        effects.notes.append(_NO_GRADIENT)
        return
    if hooked.has_decoder:
        effects.notes.append(_ENCODER_HEADS)
    if not hooked.layers[-1].pre_norm:
        effects.notes.append(_POST_NORM)
    if effects.metric != "logit difference":
        effects.notes.append(_BY_GRADIENT)


def _add_patch_effects(
    effects: Effects,
    hooked: HookedModel,
    prompts: Sequence[TokenizedPrompt],
    metric: Metric | None,
    by_position: bool,
) -> None:
    indices = [index for index, prompt in enumerate(prompts) if prompt.corrupt]
    paired = [prompts[index] for index in indices]

    def among_all(values: Tensor) -> Tensor:
        spread = torch.full_like(effects.values, torch.nan)
        spread[indices] = values.double()
        return spread

    if by_position:
        effects.positions = list(range(-max(len(prompt.example) for prompt in paired), 0))
    patched = patch_effects(hooked, paired, metric, [None, *effects.positions])
    effects.corrupt_values = among_all(patched.corrupt_values)
    for name, by_offset in patched.effects.items():
        effects.patch_by_prompt[name] = among_all(by_offset[:, 0])
        if by_position:
            effects.patch_by_position[name] = by_offset[:, 1:].mean(0)
