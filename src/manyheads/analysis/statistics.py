"""How sharp and how far each head's attention is."""

from collections.abc import Iterator

import torch

from manyheads.analysis.reduction import PatternView, Term


def pattern_statistics(view: PatternView) -> Iterator[tuple[str, Term]]:
    yield "confidence", Term(view.largest, view.uniform.amax(-1), view.real)
    yield (
        "entropy",
        Term(torch.special.entr(view.pattern).sum(-1), torch.special.entr(view.uniform).sum(-1), view.real),
    )
    if view.layer.stack != "cross":
        distance = view.offset.abs().to(view.pattern)
        weighted = torch.einsum("bhqk,qk->bhq", view.pattern, distance)
        yield "distance", Term(weighted, (view.uniform * distance).sum(-1), view.real)
