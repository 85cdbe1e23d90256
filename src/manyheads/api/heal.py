"""`manyheads.heal`."""

from os import PathLike
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.edit import pipeline
from manyheads.edit.healing import Healing, require_match
from manyheads.edit.lock import claimed
from manyheads.edit.request import Request, read_text
from manyheads.edit.working_copy import working_copy
from manyheads.edit.workload import announce_fit
from manyheads.errors import ManyheadsError
from manyheads.evaluation.documents import windowed_context
from manyheads.files.text.records import Columns
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.model import BATCH_TOKENS
from manyheads.plan import read_record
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
    prompts: Any = None,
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

    Agreement and divergence, before and after, are against the teacher. `prompts` is your own task.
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
        open_model(teacher, tokenizer, teacher_options, full_precision=False) as original,
    ):
        require_match(working.hooked, original)
        asked = {"steps": count, "weights": weights, "seed": seed, "teacher": original.name}
        request = Request("heal", asked, data_options, seed, resume, prompts=prompts)
        made_for = windowed_context(read_record(working.hooked.model.config))
        made_for = made_for and min(made_for, working.hooked.context)
        text = read_text(
            request, working.hooked, gradient_steps=True, teacher=original, long_context=made_for
        )
        edit = Healing(count, all_weights)
        announce_fit(working.hooked, text, edit.settings, steps=count)
        return Edited._of(pipeline.run(edit, request, working, text, teacher=original))
