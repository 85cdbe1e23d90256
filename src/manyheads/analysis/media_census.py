"""Measure every head of a model that reads images or sound."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pkgutil import resolve_name

import torch

from manyheads.analysis.importance.ranker import Ranker, require_rankable
from manyheads.analysis.importance.registry import DEFAULT_METHOD, statistic_name
from manyheads.analysis.inspection import Measurements
from manyheads.analysis.outputs import head_outputs
from manyheads.analysis.reduction import PatternView, Term, mean_scores, require_heads
from manyheads.analysis.roles.evidence import MediaContext
from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.statistics import pattern_statistics
from manyheads.models.batch import Example
from manyheads.models.media import patch_grid
from manyheads.models.model import HookedModel


def take_media_census(
    hooked: HookedModel, examples: Sequence[Example], seed: int, methods: Sequence[str]
) -> Measurements:
    require_heads(hooked)
    for method in methods:
        require_rankable(hooked, method)
    ranker = Ranker(hooked, examples, seed)
    means = mean_scores(hooked, ranker.batches, "Patterns", _statistics)
    measured = Measurements(statistics={name: mean.by_head for name, mean in means.items()})
    if ranker.task.unscorable:
        measured.notes.append(f"Importance and idleness were not measured: {ranker.task.unscorable}.")
    else:
        measured.importance = ranker.scores(DEFAULT_METHOD)
        measured.statistics["output_size"] = head_outputs(hooked, ranker.batches).variation
    context = MediaContext(hooked, ranker.batches, means, measured)
    for role in ROLES.values():
        if hooked.medium in role.media:
            measured.findings |= resolve_name(f"manyheads.analysis.roles.{role.measure}")(context)
    for method in methods:
        if method != DEFAULT_METHOD:
            measured.statistics[statistic_name(method)] = ranker.scores(method)
    measured.notes.append(
        f"Circuits and the roles of language were not measured, as the model reads {hooked.medium}."
    )
    return measured


def _statistics(view: PatternView) -> Iterator[tuple[str, Term]]:
    terms = dict(pattern_statistics(view, separators=torch.empty(0, dtype=torch.long)))
    del terms["sink"]
    heard = [example.heard for example in view.batch.examples if example.heard]
    if view.layer.in_decoder:
        yield from terms.items()
    elif heard:
        # Most of a short recording's frames are the silence that fills it up.
        counted = torch.tensor(heard, device=view.real.device)[:, None] > view.query_position.T
        yield from ((name, replace(term, counted=counted)) for name, term in terms.items())
    else:
        yield from (terms | {"distance": _patch_distance(view)}).items()


def _patch_distance(view: PatternView) -> Term:
    """How far a patch looks across the image, in patches. The class token has no place, and is left out."""
    assert view.batch.media is not None
    rows, columns = patch_grid(view.layer.model, view.batch.media)
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).to(view.pattern)
    distance = torch.cdist(places, places)
    among_patches = view.pattern[..., 1:, 1:]
    looked = (among_patches * distance).sum(-1) / among_patches.sum(-1).clamp(min=1e-30)
    return Term(looked, distance.mean(-1).expand(len(looked), 1, -1), view.real[:, 1:])
