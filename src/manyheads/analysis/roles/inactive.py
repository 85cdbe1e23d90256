"""Heads that do little: sinks (Gu et al. 2024), and heads whose output is nearly constant and irrelevant."""

from statistics import fmean

from manyheads.analysis.inspection import Evidence, Findings
from manyheads.analysis.roles.evidence import MediaContext, RoleContext, label_heads
from manyheads.analysis.roles.registry import ROLES

_VARIATION = 0.03
_SHARE_OF_MEAN_IMPORTANCE = 0.1


def sink_role(context: RoleContext) -> Findings:
    return {"sink": label_heads(context.pattern_means["sink"], 0.0)}


def idle_role(context: RoleContext | MediaContext) -> Findings:
    """A specialist is never idle: an induction head does nothing on most text, and yet the model needs it."""
    measured = context.measured
    if not measured.importance:
        return {}
    mean = fmean(measured.importance.values())
    far_past = measured.statistics.get("far_past", {})
    # By rank, since one head's price can outweigh all others.
    usual_far_past = sorted(far_past.values())[3 * len(far_past) // 4] if far_past else 0.0
    evidence = {}
    for head, variation in measured.statistics["output_size"].items():
        share = measured.importance[head] / mean if mean else 0.0
        specialities = [
            ROLES[role].title.lower() for role in measured.roles_of(head) if ROLES[role].speciality
        ]
        quiet = variation <= _VARIATION
        withheld = ""
        if quiet and specialities:
            withheld = (
                f"It is specialised, and the input may not call on its role: {', '.join(specialities)}."
            )
        elif quiet and share > _SHARE_OF_MEAN_IMPORTANCE:
            withheld = f"It writes little, but its importance is {share:.0%} of the mean head's."
        elif quiet and far_past.get(head, 0.0) > usual_far_past:
            withheld = (
                "It does little in short passages, but its far past is among the quarter that is worth most."
            )
        detail = (
            f"Its importance is {share:.0%} of the mean head's. An idle head has at most "
            f"{_SHARE_OF_MEAN_IMPORTANCE:.0%}, and is not specialised."
        )
        evidence[head] = Evidence(variation, None, _VARIATION, quiet and not withheld, detail, withheld)
    return {"idle": evidence}
