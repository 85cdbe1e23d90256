"""Heads that attend to the indirect object's name, and raise or lower its logit (Wang et al. 2022)."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from manyheads.analysis.inspection import Findings
from manyheads.analysis.reduction import batched
from manyheads.analysis.roles.evidence import (
    RoleContext,
    UnmeasurableError,
    judge,
    require_logits,
)
from manyheads.analysis.tracing.direct import attribute
from manyheads.analysis.tracing.task import PromptBatch
from manyheads.data.probes.templates import IOIProbe, ioi_probes
from manyheads.data.prompts import TokenizedPrompt
from manyheads.models.hooks.sites import add_hook
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.progress import track

_PROBES = 24
_EFFECT = 0.3
_ATTENTION = 0.25


def name_mover_roles(context: RoleContext) -> Findings:
    tokenizing = context.tokenizing
    hooked = tokenizing.hooked
    if hooked.kind not in (Kind.CAUSAL, Kind.MASKED):
        return {}
    require_logits(hooked)
    ending = f" {tokenizing.tokenizer.mask_token}." if hooked.kind == Kind.MASKED else ""
    probes = ioi_probes(tokenizing, _PROBES, Random(context.seed), ending)
    if len(probes) < _PROBES // 2:
        raise UnmeasurableError(
            "the tokenizer splits the names, or the prompts do not fit the model's context"
        )
    rows = defaultdict(list)
    for asked in track(batched(hooked, probes, lambda probe: probe.encoded.example).values(), "Names"):
        for layer, measures in _measure(hooked, asked).items():
            rows[layer].append(measures)

    findings: Findings = {"name_mover": {}, "negative_name_mover": {}}
    for layer in hooked.live_layers:
        means = torch.cat(rows[layer]).mean(0).tolist()
        for head, (effect, right, wrong) in zip(layer.heads, means, strict=True):
            attends = right >= _ATTENTION and right > wrong
            objection = (
                "" if attends else "It attends too little to the right name, so it does not move that name."
            )
            detail = (
                f"It gives {right:.2f} of its attention to the right name and {wrong:.2f} to the wrong one's first "
                f"mention; a label needs {_ATTENTION}, and the larger share."
            )
            for role, score in (("name_mover", effect), ("negative_name_mover", -effect)):
                findings[role][head] = judge(score, 0.0, _EFFECT, detail, objection)
    return findings


def _measure(hooked: HookedModel, probes: Sequence[IOIProbe]) -> dict[Layer, Tensor]:
    """As [batch, heads, 3]: the direct effect, and the attention to the right and the wrong name."""
    prompts = []
    for probe in probes:
        ids = probe.encoded.ids
        position = len(ids) - 1 if hooked.kind == Kind.CAUSAL else ids.index(hooked.tokenizer.mask_token_id)
        prompts.append(TokenizedPrompt(probe.encoded.example, position, ids[probe.right], ids[probe.wrong]))
    attention = {}

    def look(layer: Layer, pattern: Tensor) -> None:
        queries = [prompt.position for prompt in prompts]
        names = [probe.right for probe in probes], [probe.wrong for probe in probes]
        attention[layer] = [pattern[range(len(probes)), :, queries, keys] for keys in names]

    with add_hook(hooked.layers, "pattern", look):
        _, effects = attribute(PromptBatch(hooked, prompts))
    return {
        layer: torch.stack([effects[layer][:, : len(layer.head_ids)], *attention[layer]], -1)
        for layer in hooked.live_layers
    }
