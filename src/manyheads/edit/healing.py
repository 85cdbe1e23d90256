"""Distil an edited model from the model that it was made from."""

from functools import partial

from manyheads.edit.fit.distillation import distil
from manyheads.edit.fit.fitter import Fitter
from manyheads.errors import ManyheadsError
from manyheads.models.hooks.replay import Replay
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import all_attention_parameters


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


def distil_from(teacher: HookedModel, fitter: Fitter, steps: int, *, all_weights: bool) -> bool:
    """Says whether that helped. If it did not, the weights are as they were."""
    student, settings = fitter.task.hooked, fitter.settings
    parameters = list(student.model.parameters()) if all_weights else all_attention_parameters(student)
    rate = settings.all_weights_rate if all_weights else settings.attention_rate
    passes = fitter.calibration.split(student).map(partial(Replay, teacher))
    with fitter.fast():
        return distil(fitter.task, parameters, passes, steps, rate, settings, fitter.journal, "heal")
