"""Score any number of models, or states of one model, on the same held-out text."""

from collections.abc import Sequence
from dataclasses import dataclass

from manyheads.evaluation.abilities.exam import Exam, prepare_exam
from manyheads.evaluation.abilities.scores import Scores, take_exam
from manyheads.evaluation.profile import Profile, profile
from manyheads.evaluation.quality import Quality, measure_quality, record_passes
from manyheads.evaluation.task import Task
from manyheads.models.batch import Example
from manyheads.models.hooks.replay import Replay
from manyheads.models.model import HookedModel


@dataclass(frozen=True)
class Scored:
    profile: Profile
    abilities: Scores | None


@dataclass(frozen=True)
class Scorer:
    reference: list[Replay]  # what the intact model made of the text
    exam: Exam | None

    @classmethod
    def of(
        cls,
        intact: HookedModel,
        text: Sequence[Example],
        *,
        tokens: int,
        context: int,
        seed: int,
        long_context: int | None = None,
    ) -> "Scorer":
        if not text:
            return cls([], None)
        task = Task(intact)
        exam = prepare_exam(
            intact, text, tokens=tokens, context=context, seed=seed, long_context=long_context
        )
        return cls(record_passes(task, task.with_targets(text, seed)), exam)

    def quality(self, hooked: HookedModel) -> Quality:
        """Perplexity, agreement and divergence of the model as it stands now, in one pass over the text."""
        return measure_quality(Task(hooked), self.reference, copying=False) if self.reference else Quality()

    def score(
        self, hooked: HookedModel, first: Scored | None = None, *, is_reference: bool = False
    ) -> Scored:
        """The whole report. The errors of a change are against `first`."""
        abilities = take_exam(hooked, self.exam)
        quality = Quality()
        if self.reference:
            quality = measure_quality(None if is_reference else Task(hooked), self.reference)
        return Scored(profile(hooked, quality, abilities, first.abilities if first else None), abilities)
