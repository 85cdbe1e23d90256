"""Heads whose output is nearly constant and nearly irrelevant (Elhage et al. 2021)."""

from statistics import fmean

from manyheads.analysis.roles.catalogue import RESTING
from manyheads.analysis.roles.evidence import Evidence, Findings
from manyheads.heads import HeadId

_VARIATION = 0.03
_SHARE_OF_MEAN_IMPORTANCE = 0.1


def idle_role(variation: dict[HeadId, float], importance: dict[HeadId, float], others: Findings) -> Findings:
    """A specialist is never idle: an induction head rests on most text, and yet the model needs it."""
    mean = fmean(importance.values())
    jobs = [found for role, found in others.items() if role not in RESTING]
    specialists = {head for found in jobs for head, evidence in found.items() if evidence.earned}

    def judge(head: HeadId) -> Evidence:
        share = importance[head] / mean if mean else 0.0
        quiet = variation[head] <= _VARIATION and share <= _SHARE_OF_MEAN_IMPORTANCE
        detail = (
            f"Its importance is {share:.0%} of the mean head's. An idle head has at most "
            f"{_SHARE_OF_MEAN_IMPORTANCE:.0%}, and no speciality."
        )
        return Evidence(variation[head], None, _VARIATION, quiet and head not in specialists, detail)

    return {"idle": {head: judge(head) for head in variation}}
