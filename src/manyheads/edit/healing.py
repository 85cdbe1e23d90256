"""`heal` as an edit: the plan stays, and the weights are distilled from the model that this one was made from."""

from dataclasses import dataclass, field
from functools import partial

from manyheads.edit.fit.distillation import distil
from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.pipeline import Job, Outcome
from manyheads.edit.settings import FitSettings
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.replay import Replay
from manyheads.models.layers import plan_of
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import all_attention_parameters
from manyheads.plan import Plan

_NO_GAIN = "Healing did not bring the model closer to its teacher, so its weights are unchanged."


@dataclass(frozen=True)
class Healing:
    steps: int
    all_weights: bool
    settings: FitSettings = field(default_factory=FitSettings)

    def measure(self, job: Job) -> Plan:
        return plan_of(job.hooked.layers)

    def choose(self, measured: Plan) -> Plan:
        return measured

    def apply(self, job: Job, measured: Plan, plan: Plan) -> Outcome:
        student, settings = job.hooked, self.settings
        fitter = Fitter.for_job(job, settings)
        parameters = (
            list(student.model.parameters()) if self.all_weights else all_attention_parameters(student)
        )
        rate = settings.all_weights_rate if self.all_weights else settings.attention_rate
        passes = fitter.calibration.split(student).map(partial(Replay, job.intact))
        with fitter.fast():
            helped = distil(fitter.task, parameters, passes, self.steps, rate, settings, job.journal, "heal")
        return Outcome(notes=[] if helped else [_NO_GAIN])


def require_match(student: HookedModel, teacher: HookedModel) -> None:
    if (student.kind, student.output_width) != (teacher.kind, teacher.output_width):
        raise ManyheadsError(
            f"the teacher is a {teacher.kind} with {teacher.output_width} outputs, and the model a {student.kind} "
            f"with {student.output_width}; give the model that it was made from as --teacher"
        )
    if student.vocabulary() != teacher.vocabulary():
        raise ManyheadsError(
            "the teacher has another tokenizer; give the model that this one was made from as --teacher"
        )
