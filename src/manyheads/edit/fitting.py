"""How hard to work at making up for an edit."""

from dataclasses import dataclass
from enum import StrEnum

from manyheads.edit.calibration import Calibration
from manyheads.edit.distilling import distil
from manyheads.edit.journal import Journal
from manyheads.edit.layerwise import Plan, apply_plan, fit_layerwise
from manyheads.edit.speed import Fast
from manyheads.errors import ManyheadsError
from manyheads.models.weights import attention_parameters
from manyheads.tasks.task import Task

_LAYER_STEPS = 60
_EPOCHS, _RATE = 2, 0.002


class Fit(StrEnum):
    NONE = "none"
    QUICK = "quick"
    FULL = "full"

    @classmethod
    def named(cls, name: str) -> "Fit":
        if name not in list(cls):
            raise ManyheadsError(f"--fit is none, quick or full, not {name!r}")
        return cls(name)


@dataclass(frozen=True)
class Fitter:
    task: Task
    calibration: Calibration
    seed: int
    journal: Journal
    fast: Fast

    def apply(self, plan: Plan, fit: Fit, stage: str = "edit") -> None:
        """Edit the subject, which must still be intact. `stage` names this fit in the journal."""
        subject = self.task.subject
        if fit == Fit.NONE:
            apply_plan(subject, plan)
            return
        with self.fast():
            steps = _LAYER_STEPS if fit == Fit.FULL else 0
            teacher = fit_layerwise(subject, plan, self.calibration, steps, self.seed, self.journal, stage)
            if fit == Fit.FULL:
                count = len(self.calibration.fitting)
                parameters = [each for layer in subject.layers for each in attention_parameters(layer)]
                distil(
                    self.task,
                    parameters,
                    lambda step: teacher[step % count],
                    teacher[count:],
                    _EPOCHS * count,
                    _RATE,
                    self.journal,
                    f"{stage}-whole",
                )
