"""`--max-drop`: whether the model, as it now stands, has lost no more than the user allows."""

from collections.abc import Sequence

from manyheads.edit.working_copy import WorkingCopy
from manyheads.errors import ManyheadsError
from manyheads.evaluation.abilities.items import ReportSize, make_items
from manyheads.evaluation.abilities.scores import collapsed, score_abilities
from manyheads.evaluation.quality import Quality, measure_quality, record_passes
from manyheads.evaluation.task import Task
from manyheads.models.batch import Example


class Budget:
    """Make it while the model is intact. Its text and its items are not the report's, which it would flatter."""

    def __init__(
        self, working: WorkingCopy, validation: Sequence[Example], size: ReportSize, limit: float
    ) -> None:
        hooked = working.hooked
        self._task = Task(hooked)
        self._reference = record_passes(self._task, self._task.with_targets(validation, size.seed))
        self._before = measure_quality(None, self._reference, copying=False)
        if self._before.agreement is None and self._before.similarity is None:
            raise ManyheadsError(
                f"--max-drop counts perplexity, accuracy, agreement or cosine, and a {hooked.kind} has none; use "
                "--remove or --keep"
            )
        self.limit = limit
        self.drop = 0.0  # as the last call of `is_kept` found it
        self._collapsed: set[str] = set()  # the abilities that ever ruled out an edit
        self._working = working
        self._items = make_items(hooked, validation, size, "validation")
        self._abilities = score_abilities(hooked, self._items)

    def is_kept(self) -> bool:
        """The drop is a rise in perplexity, or points of accuracy, agreement or cosine. No ability may collapse."""
        self._working.round_to_stored()
        self.drop = _drop(self._before, measure_quality(self._task, self._reference, copying=False))
        if self.drop > self.limit:
            return False
        lost = collapsed(self._abilities, score_abilities(self._working.hooked, self._items))
        self._collapsed.update(lost)
        return not lost

    def notes(self) -> list[str]:
        if not self._collapsed:
            return []
        names = ", ".join(sorted(key.replace("_", " ") for key in self._collapsed))
        return [f"A deeper cut was within --max-drop, and was passed over because of a collapse in: {names}."]


def _drop(before: Quality, now: Quality) -> float:
    if before.perplexity and now.perplexity:
        return now.perplexity / before.perplexity - 1
    if before.accuracy is not None and now.accuracy is not None:
        return before.accuracy - now.accuracy
    return 1 - (now.agreement or now.similarity or 0)
