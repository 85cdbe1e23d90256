"""`--max-drop`: whether the model, as it now stands, has lost no more than the user allows."""

from manyheads.edit.request import Text
from manyheads.edit.working_copy import WorkingCopy
from manyheads.errors import ManyheadsError
from manyheads.evaluation.abilities.exam import prepare_exam
from manyheads.evaluation.abilities.scores import Scores, ability_figures, collapsed, take_exam
from manyheads.evaluation.profile import Profile
from manyheads.evaluation.scorer import Scorer


class Budget:
    """Make it while the model is intact. It examines on other items than the report, which it would flatter."""

    def __init__(
        self,
        working: WorkingCopy,
        scorer: Scorer,
        before: Profile,
        text: Text,
        tokens: int,
        seed: int,
        limit: float,
    ) -> None:
        if not scorer.reference:
            raise ManyheadsError(
                "--max-drop needs text to keep out of the fitting, and the data is too short; give more"
            )
        if before.agreement is None and before.similarity is None:
            raise ManyheadsError(
                f"--max-drop counts perplexity, accuracy, agreement or cosine, and a {working.hooked.kind} has "
                "none; use --remove or --keep"
            )
        self.limit = limit
        self.drop = 0.0  # as the last call of `is_kept` found it
        self.collapsed: set[str] = set()  # the abilities that ever ruled out an edit
        self._working, self._scorer, self._long_context = working, scorer, text.long_context
        self._before = before
        exam = prepare_exam(
            working.hooked,
            text.corpus.held_out,
            tokens=tokens,
            context=text.corpus.context,
            seed=seed,
            long_context=text.long_context,
            purpose="fitting",
        )
        self._exam = exam.brief() if exam else None
        self._intact = take_exam(working.hooked, self._exam)

    def is_kept(self) -> bool:
        """The drop is a rise in perplexity, or points of accuracy, agreement or cosine. No ability may collapse."""
        working = self._working
        working.round_to_stored()
        self.drop = self._quality_drop()
        if self.drop > self.limit:
            return False
        scores = take_exam(working.hooked, self._exam)
        if self._long_context:
            self.drop = max(self.drop, _long_perplexity(scores) / _long_perplexity(self._intact) - 1)
        lost = collapsed(self._intact, scores)
        self.collapsed.update(lost)
        return self.drop <= self.limit and not lost

    def notes(self) -> list[str]:
        if not self.collapsed:
            return []
        names = ", ".join(sorted(key.replace("_", " ") for key in self.collapsed))
        return [f"A deeper cut was within --max-drop, and was passed over because of a collapse in: {names}."]

    def _quality_drop(self) -> float:
        before = self._before
        now = self._scorer.quality(self._working.hooked)
        if before.perplexity and now.perplexity:
            return now.perplexity / before.perplexity - 1
        if before.accuracy is not None and now.accuracy is not None:
            return before.accuracy - now.accuracy
        return 1 - (now.agreement or now.similarity or 0)


def _long_perplexity(scores: Scores | None) -> float:
    return ability_figures(scores, None).get("long_perplexity") or 1.0
