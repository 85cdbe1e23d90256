"""Quality against the share of heads removed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from manyheads.analysis.outputs import head_outputs
from manyheads.data.corpus import Corpus
from manyheads.edit.calibration.batches import calibrate
from manyheads.edit.fit.fitter import Fitter, choose_precision
from manyheads.edit.journal import Journal
from manyheads.edit.pruning.choosing import Chooser, measure_heads
from manyheads.edit.pruning.removal import Weights, sliced_to
from manyheads.edit.settings import Effort, FitSettings
from manyheads.edit.working_copy import scratch_copy
from manyheads.errors import ManyheadsError
from manyheads.evaluation.quality import Pass, Quality, measure_quality, record_passes
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.hooks.sites import ablated
from manyheads.models.model import HookedModel
from manyheads.progress import track

_POINTS = 8


@dataclass(frozen=True)
class CurvePoint:
    removed: int
    share: float
    masked: Quality  # the least important heads replaced by their means
    pruned: Quality | None  # as many heads chosen and repaired as `prune --fit quick` does; None if it cannot


def quality_curve(
    hooked: HookedModel, corpus: Corpus, order: Sequence[HeadId], seed: int
) -> list[CurvePoint]:
    """`order` runs from the least important head to the most."""
    task = Task(hooked)
    task.require_scorable("--curve")
    if not corpus.held_out:
        raise ManyheadsError(
            "--curve needs text to keep out of the ranking, and the data is too short; give more"
        )
    reference = record_passes(task, task.with_targets(corpus.held_out, seed))
    means = head_outputs(hooked, hooked.batches(task.with_targets(corpus.examples, seed))).means
    counts = sorted({len(order) * step // _POINTS for step in range(_POINTS)} - {0})
    pruned = _pruned(hooked, corpus, reference, counts, seed)
    intact = measure_quality(None, reference)
    points = []
    for count in track(counts, "Removing heads"):
        with ablated(hooked.layers, set(order[:count]), means):
            masked = measure_quality(task, reference)
        points.append(CurvePoint(count, count / len(order), masked, next(pruned, None)))
    return [CurvePoint(0, 0.0, intact, intact if points and points[0].pruned else None), *points]


def _pruned(
    hooked: HookedModel, corpus: Corpus, reference: Sequence[Pass], counts: Sequence[int], seed: int
) -> Iterator[Quality]:
    try:
        task = Task(scratch_copy(hooked))
    except ManyheadsError:  # it can be masked, though not pruned
        return
    settings = FitSettings(Effort.QUICK)
    fast = choose_precision(task, corpus.examples, seed, settings)
    calibration = calibrate(task, corpus, 0, seed, settings, Journal(), fast)
    fitter = Fitter(task, calibration, seed, settings, Journal(), fast)
    chooser = Chooser(measure_heads(fitter, repaired=True), uniform=False)
    intact = Weights.of(fitter)
    for count in counts:
        fitter.fit(sliced_to(chooser.plan(count)), Effort.QUICK)
        yield measure_quality(task, reference)
        intact.install(fitter)
