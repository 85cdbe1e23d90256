"""Roles that show on a random run of tokens said twice, where only position and identity can matter.

Positional heads: Voita et al. 2019. Duplicate-token heads: Wang et al. 2022. Induction heads: Olsson et al. 2022.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from manyheads.analysis.inspection import Evidence, Findings
from manyheads.analysis.reduction import Keys, Mean, PatternView, Term, mean_scores
from manyheads.analysis.roles.evidence import (
    RoleContext,
    label_heads,
    unmeasurable_if_refused,
)
from manyheads.data.probes.repeats import longest_run, random_runs
from manyheads.data.tokenizing import Tokenizing
from manyheads.heads import HeadId
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel

_RUNS = 8
_RUN_LENGTH = 50
_FARTHEST_OFFSET = 8
_POSITIONAL = 0.5
_POSITIONAL_HITS = 0.9
# A head that matches tokens perfectly also matches its own position, and so gives the earlier copy only half.
_MATCHING = 0.4


@dataclass(frozen=True)
class RepeatProbes:
    examples: Sequence[Example]
    start: int  # where the first copy begins
    length: int


def repeat_probes(tokenizing: Tokenizing, seed: int) -> RepeatProbes:
    length = min(_RUN_LENGTH, longest_run(tokenizing, tokenizing.hooked.context))
    runs = random_runs(tokenizing, _RUNS, length, torch.Generator().manual_seed(seed))
    examples = [Example(tokenizing.with_probe_specials(run * 2)) for run in runs]
    return RepeatProbes(examples, len(tokenizing.probe_specials[0]), length)


def repeated_token_roles(context: RoleContext) -> Findings:
    with unmeasurable_if_refused():
        probes = repeat_probes(context.tokenizing, context.seed)
    return repeat_roles(context.tokenizing.hooked, probes)


def repeat_roles(hooked: HookedModel, probes: RepeatProbes) -> Findings:
    """Previous token, next token, fixed offset, duplicate token and induction."""
    # Offsets stop short of the run's length, where they would measure induction instead.
    farthest = max(1, min(_FARTHEST_OFFSET, probes.length - 2))
    offsets = range(-farthest, farthest + 1)

    def reduce(view: PatternView) -> Iterator[tuple[str, Term]]:
        if view.layer.stack == "cross":
            return
        positions = view.query_position[:, 0]
        for offset in offsets:
            yield f"at {offset}", view.attention_at(positions + offset)
            yield f"hits {offset}", view.hits_at(positions + offset)
        yield "duplicate_token", view.attention_at(_from_second_copy(view, probes, -probes.length))
        yield "induction", induction_term(view, probes)

    means = mean_scores(hooked, hooked.batches(probes.examples), "Repeated tokens", reduce)
    at = {offset: _positional(offset, means[f"at {offset}"], means[f"hits {offset}"]) for offset in offsets}
    others = [at[offset] for offset in offsets if abs(offset) != 1]
    return {
        "previous_token": at[-1],
        "next_token": at[1],
        "fixed_offset": {
            head: max((found[head] for found in others if head in found), key=lambda evidence: evidence.score)
            for head in at[0]
        },
        "duplicate_token": label_heads(means["duplicate_token"], _MATCHING),
        "induction": label_heads(means["induction"], _MATCHING),
    }


def induction_term(view: PatternView, probes: RepeatProbes) -> Term:
    return view.attention_at(_from_second_copy(view, probes, 1 - probes.length))


def _from_second_copy(view: PatternView, probes: RepeatProbes, offset: int) -> Keys:
    """The key at this offset from each query of the second copy."""
    positions = view.query_position[:, 0]
    start = view.start + probes.start + probes.length
    return torch.where((positions >= start) & (positions < start + probes.length), positions + offset, -1)


def _positional(offset: int, weight: Mean, hits: Mean) -> dict[HeadId, Evidence]:
    where = f"at offset {offset:+d}" if offset else "on the token itself"
    evidence = label_heads(weight, _POSITIONAL)
    # A head that nearly always peaks there need only stand clear of chance, which rules out nearly even weights.
    lenient = label_heads(weight, 0.0)
    for head, share in hits.by_head.items():
        chosen = lenient[head] if share >= _POSITIONAL_HITS else evidence[head]
        evidence[head] = replace(chosen, detail=f"Its largest weight is {where} {share:.0%} of the time.")
    return evidence
