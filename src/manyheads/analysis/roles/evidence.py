"""What a role's function is given, and how it turns scores into labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from manyheads.analysis.inspection import Evidence, Measurements
from manyheads.analysis.reduction import Mean
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.task import Task
from manyheads.files.tables.coref import CorefExample
from manyheads.files.text.treebank import Sentence
from manyheads.heads import HeadId
from manyheads.models.batch import Batch, Example
from manyheads.models.model import HookedModel
from manyheads.models.weights.embeddings import has_unembedding
from manyheads.models.weights.views import require_weights

# In a short context chance itself is high, so every label also asks for this much more than chance.
_ABOVE_CHANCE = 0.3


@dataclass(frozen=True)
class RoleContext:
    tokenizing: Tokenizing  # it holds the model, as `hooked`
    seed: int
    examples: Sequence[Example] = ()  # the text that is measured
    treebank: Sequence[Sentence] | None = None  # the user's, in place of the built-in probes
    coref: Sequence[CorefExample] | None = None
    pattern_means: dict[str, Mean] = field(default_factory=dict)  # of `pattern_statistics`, on the text
    # The statistics, the importance and the roles listed before this one. A role may add notes.
    measured: Measurements = field(default_factory=Measurements)


@dataclass(frozen=True)
class MediaContext:
    """The same for a model that reads images or sound, which has no probes."""

    hooked: HookedModel
    batches: Sequence[Batch]
    pattern_means: dict[str, Mean]
    measured: Measurements


class UnmeasurableError(ManyheadsError):
    """Why one part of a census cannot be taken on this model. The census notes it and goes on."""


@contextmanager
def unmeasurable_if_refused() -> Iterator[None]:
    try:
        yield
    except ManyheadsError as refusal:
        raise UnmeasurableError(str(refusal)) from refusal


def require_logits(hooked: HookedModel) -> None:
    """For roles that are defined by what a head adds to the logits."""
    with unmeasurable_if_refused():
        require_weights(hooked, "a direct effect")
        Task(hooked).require_scorable("a direct effect")
    if not has_unembedding(hooked):
        raise UnmeasurableError("the unembedding is not a plain matrix")


def judge(score: float, chance: float, threshold: float, detail: str, objection: str = "") -> Evidence:
    """The label needs the threshold and no `objection`, which is a sentence on any other test that the head fails."""
    passes = score >= threshold
    return Evidence(score, chance, threshold, passes and not objection, detail, objection if passes else "")


def label_heads(mean: Mean, at_least: float) -> dict[HeadId, Evidence]:
    """Label the heads that reach `at_least` and stand clear of chance."""
    evidence = {}
    for head, score in mean.by_head.items():
        threshold = max(at_least, mean.chance[head] + _ABOVE_CHANCE)
        evidence[head] = Evidence(score, mean.chance[head], threshold, score >= threshold)
    return evidence
