"""All that a census measures on the user's text, from as few passes over it as the model allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from manyheads.analysis.circuits.likeness import PatternProducts, likeness
from manyheads.analysis.circuits.wiring import Likeness
from manyheads.analysis.examples.estimated import ExampleEstimator
from manyheads.analysis.examples.places import Lookups
from manyheads.analysis.gradients import RecordedPass
from manyheads.analysis.importance.fisher import fisher
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.inspection import Passage
from manyheads.analysis.outputs import OutputMoments, head_outputs
from manyheads.analysis.reduction import Mean, MeanScores, PatternView, observe, watching_patterns
from manyheads.analysis.statistics import pattern_statistics
from manyheads.data.tokenizing import Tokenizing
from manyheads.heads import HeadId
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import Kind


@dataclass(frozen=True)
class TextMeasurements:
    """What the model does not allow is empty."""

    pattern_means: dict[str, Mean]
    output_size: dict[HeadId, float]
    likeness: dict[str, Likeness]
    importance: dict[HeadId, float]
    passages: dict[HeadId, list[Passage]]


def measure_text(
    tokenizing: Tokenizing,
    examples: Sequence[Example],
    ranker: Ranker,
    *,
    weights_readable: bool,
    passages: bool,
) -> TextMeasurements:
    hooked = tokenizing.hooked
    products = PatternProducts(tokenizing)
    scores = MeanScores(partial(pattern_statistics, separators=products.separators))

    def add_patterns(view: PatternView) -> None:
        products.add(view)
        scores.add(view)

    # The pass for importance shows the patterns too, unless it masks tokens or gives a decoder other text.
    shared = not ranker.task.unscorable and hooked.kind not in (Kind.MASKED, Kind.SEQ2SEQ)
    if not shared:
        observe(hooked, hooked.batches(sorted(examples, key=len)), "Patterns", add_patterns)
    if ranker.task.unscorable:
        covariance = head_outputs(hooked, ranker.batches).covariance if weights_readable else {}
        return TextMeasurements(scores.means(), {}, likeness(products.totals, covariance), {}, {})

    moments = OutputMoments(hooked)
    estimator = ExampleEstimator(tokenizing, ranker.batches, weights_readable=weights_readable)

    def run(batch: Batch) -> RecordedPass:
        lookups = Lookups(batch, products.separators)
        quoted = passages and batch in estimator.sample

        def look(view: PatternView) -> None:
            if quoted:
                lookups.add(view)
            if shared:
                add_patterns(view)

        with moments.watching(batch), watching_patterns(hooked.layers, batch, look, for_backward=True):
            recorded = RecordedPass(ranker.task, batch)
        if quoted:
            # The means so far will do for an estimate.
            estimator.add(recorded, lookups, moments.result().means)
        return recorded

    importance = fisher(ranker, run)
    outputs = moments.result()
    alike = likeness(products.totals, outputs.covariance)
    return TextMeasurements(scores.means(), outputs.variation, alike, importance, estimator.passages())
