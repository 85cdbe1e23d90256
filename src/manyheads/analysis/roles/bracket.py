"""Heads that take a closing bracket to its own opening one."""

from collections import Counter
from collections.abc import Iterator
from random import Random

import torch

from manyheads.analysis.inspection import Evidence, Findings
from manyheads.analysis.reduction import PatternView, Term, batched, mean_scores
from manyheads.analysis.roles.evidence import (
    RoleContext,
    UnmeasurableError,
    judge,
)
from manyheads.data.probes.templates import bracket_probes
from manyheads.heads import HeadId

_PROBES = 8
_AT_LEAST = 0.3
_ABOVE_BASELINE = 0.1


def bracket_role(context: RoleContext) -> Findings:
    hooked = context.tokenizing.hooked
    probes = bracket_probes(context.tokenizing, _PROBES, Random(context.seed))
    if len(probes) < _PROBES // 2:
        raise UnmeasurableError("its probes do not fit this model's context or tokenizer")
    batches = batched(hooked, probes, lambda probe: probe.encoded.example)

    def reduce(view: PatternView) -> Iterator[tuple[str, Term]]:
        if view.layer.stack == "cross":
            return
        own = torch.zeros_like(view.visible)
        latest = torch.zeros_like(view.visible)
        for row, probe in enumerate(batches[view.batch]):
            for opening, closing in probe.pairs:
                last = max(other for other, _ in probe.pairs if other < closing)
                own[row, closing + view.start, opening + view.start] = True
                latest[row, closing + view.start, last + view.start] = last != opening
        yield "all", view.attention_to(own)
        yield "outer", view.attention_to(own & latest.any(-1, keepdim=True))
        yield "latest", view.attention_to(latest)

    means = mean_scores(hooked, list(batches), "Brackets", reduce)
    distances = Counter(closing - opening for probe in probes for opening, closing in probe.pairs)
    baseline = max(distances.values()) / distances.total()
    threshold = max(_AT_LEAST, baseline + _ABOVE_BASELINE)

    def evidence_for(head: HeadId, score: float) -> Evidence:
        outer, latest = (means[name].by_head.get(head, 0.0) for name in ("outer", "latest"))
        detail = (
            f"Where another pair lies inside, it gives {outer:.2f} to its own opening bracket and {latest:.2f} to "
            "the latest one; a label needs more for its own."
        )
        objection = (
            "" if outer > latest else "It prefers the latest opening bracket, so it does not count depth."
        )
        return judge(score, baseline, threshold, detail, objection)

    return {"bracket": {head: evidence_for(head, score) for head, score in means["all"].by_head.items()}}
