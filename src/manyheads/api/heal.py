"""`manyheads.heal`."""

from functools import partial
from os import PathLike
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.edit.fit.distillation import distil
from manyheads.edit.fit.fitter import Fit
from manyheads.edit.session import EditSession
from manyheads.edit.working_copy import working_copy
from manyheads.errors import ManyheadsError
from manyheads.evaluation.task import Task
from manyheads.files.records import Columns
from manyheads.models.hooks.replay import Replay
from manyheads.models.loading import LoadOptions
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.models.opening import ModelSource, open_model
from manyheads.models.weights.views import all_attention_parameters
from manyheads.units import parse_count

# Half of the text in a fit is the model's own, so this many of the user's tokens give each step fresh ones.
_TOKENS_A_STEP = BATCH_TOKENS // 2
_RATES = {"attention": 0.002, "all": 0.0005}


def heal(
    model: ModelSource,
    *,
    teacher: ModelSource,
    tokenizer: Any = None,
    steps: int | str = 200,
    weights: str = "attention",
    data: Any = None,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    label_column: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    inplace: bool = False,
    resume: str | PathLike[str] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Edited:
    """Distil an edited model from its original: its attention weights, or with `weights="all"` every one.

    Agreement and divergence, before and after, are against the teacher.
    """
    count = parse_count(steps, "--steps")
    if weights not in _RATES:
        raise ManyheadsError(f"--weights is attention or all, not {weights!r}")
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens or count * _TOKENS_A_STEP, context)
    settings = {"steps": count, "weights": weights, "seed": seed}
    load_options = LoadOptions(device, dtype, trust_remote_code)
    with (
        working_copy(
            model,
            tokenizer,
            load_options,
            "heal",
            inplace=inplace,
            needs_text=True,
            edits_all=weights == "all",
        ) as working,
        open_model(teacher, tokenizer, load_options) as original,
    ):
        student = working.hooked
        _require_match(student, original)
        session = EditSession(
            working,
            "heal",
            settings | {"teacher": original.name},
            data_options,
            Fit.FULL,
            seed,
            resume,
            Task(original),
        )
        session.require_calibration()
        before, fitter = session.begin(), session.fitter
        learning = (
            all_attention_parameters(student) if weights == "attention" else [*student.model.parameters()]
        )
        samples = fitter.calibration.rounds(student).map(partial(Replay, original))
        with fitter.fast():
            helped = distil(session.task, learning, samples, count, _RATES[weights], fitter.journal, "heal")
        if not helped:
            session.notes.append(
                "Healing did not bring the model closer to its teacher, so its weights are unchanged."
            )
        return session.finish(before, [], {})


def _require_match(student: HookedModel, teacher: HookedModel) -> None:
    if (student.kind, student.output_width) != (teacher.kind, teacher.output_width):
        raise ManyheadsError(
            f"the teacher is a {teacher.kind} with {teacher.output_width} outputs, and the model a {student.kind} "
            f"with {student.output_width}; give the model that it was made from as --teacher"
        )
    if student.tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
        raise ManyheadsError(
            "the teacher has another tokenizer; give the model that this one was made from as --teacher"
        )
