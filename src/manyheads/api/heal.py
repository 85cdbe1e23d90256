"""`manyheads.heal`."""

from os import PathLike
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.edit.healing import distil_from, require_match
from manyheads.edit.lock import claimed
from manyheads.edit.session import EditSession
from manyheads.edit.settings import FitSettings
from manyheads.edit.working_copy import working_copy
from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Columns
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.model import BATCH_TOKENS
from manyheads.units import parse_count

# Half of the text in a fit is the model's own, so this many of the user's tokens give each step fresh ones.
_TOKENS_A_STEP = BATCH_TOKENS // 2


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
    encoding: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    inplace: bool = False,
    resume: str | PathLike[str] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Edited:
    """Distil an edited model from its original: its attention weights, or with `weights="all"` every one.

    Agreement and divergence, before and after, are against the teacher.
    """
    count = parse_count(steps, "--steps")
    if weights not in ("attention", "all"):
        raise ManyheadsError(f"--weights is attention or all, not {weights!r}")
    all_weights = weights == "all"
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens or count * _TOKENS_A_STEP, context, encoding)
    load_options = LoadOptions(device, dtype, trust_remote_code, revision)
    student_options, teacher_options = load_options.among([model, teacher])
    with (
        claimed(resume),
        working_copy(
            model, tokenizer, student_options, "heal", inplace=inplace, needs_text=True, edits_all=all_weights
        ) as working,
        open_model(teacher, tokenizer, teacher_options) as original,
    ):
        require_match(working.hooked, original)
        request = {"steps": count, "weights": weights, "seed": seed, "teacher": original.name}
        session = EditSession(working, "heal", request, data_options, seed, resume, original)
        session.read_text(required=True)
        session.plan_fit(FitSettings(), steps=count)
        before = session.measure_before()
        fitter = session.calibrate(FitSettings())
        if not distil_from(original, fitter, count, all_weights=all_weights):
            session.notes.append(
                "Healing did not bring the model closer to its teacher, so its weights are unchanged."
            )
        return Edited._of(session, before, session.measure_after())
