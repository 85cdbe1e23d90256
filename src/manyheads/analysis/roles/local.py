"""Heads of a vision model that look near their own patch (Dosovitskiy et al. 2021)."""

from manyheads.analysis.inspection import Evidence, Findings
from manyheads.analysis.roles.evidence import MediaContext

_SHARE_OF_CHANCE = 0.4


def local_role(context: MediaContext) -> Findings:
    distance = context.pattern_means["distance"]
    evidence = {}
    for head in (head for layer in context.hooked.layers if not layer.in_decoder for head in layer.heads):
        threshold = _SHARE_OF_CHANCE * distance.chance[head]
        score = distance.by_head[head]
        evidence[head] = Evidence(score, distance.chance[head], threshold, score <= threshold)
    return {"local": evidence}
