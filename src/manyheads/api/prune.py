"""`manyheads.prune`."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.edit import pipeline
from manyheads.edit.lock import claimed
from manyheads.edit.notices import bundled_notice, require_unwindowed
from manyheads.edit.pruning.amount import Amount
from manyheads.edit.pruning.pruning import Pruning
from manyheads.edit.pruning.removal import without
from manyheads.edit.request import Request, read_text
from manyheads.edit.settings import Effort, FitSettings
from manyheads.edit.shapes import uniform_shapes
from manyheads.edit.working_copy import working_copy
from manyheads.edit.workload import announce_fit
from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Columns
from manyheads.heads import HeadId
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource
from manyheads.models.layers import plan_of
from manyheads.models.model import HookedModel
from manyheads.runtimes.registry import require_runtime, shape_rules
from manyheads.runtimes.shapes import ShapeRules


def prune(
    model: ModelSource,
    *,
    tokenizer: Any = None,
    remove: float | str | None = None,
    keep: int | str | None = None,
    remove_heads: str | Iterable[str] | None = None,
    max_drop: float | str | None = None,
    uniform: bool = False,
    method: str = "surgeon",
    fit: str | FitSettings = "full",
    for_runtime: str | None = None,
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
    """Physically remove heads: a share, all but `keep`, those named, or as many as `max_drop` allows.

    `fit` is "none" to slice only, "quick" to repair in closed form, "layers" to add gradient steps on each layer, or
    "full" to add them on the whole model. `for_runtime` is "llama.cpp" or "vllm", to choose among the shapes that this
    runtime loads. `prompts` is your own task, as a file or as rows, which is scored before and after. `resume` names a
    folder that holds finished stages until the result is saved, so that an interrupted call can go on.
    """
    amount = Amount.parse(remove, keep, remove_heads, max_drop, uniform)
    settings = FitSettings.of(fit)
    if method not in ("surgeon", "gates"):
        raise ManyheadsError(f"--method is surgeon or gates, not {method!r}")
    if method == "gates" and (uniform or for_runtime or amount.heads or amount.max_drop):
        raise ManyheadsError(
            "--method gates learns toward a count, so it takes --remove or --keep, and no --uniform or --for"
        )
    asked = amount.request() | {"method": method, "fit": settings.effort, "seed": seed}
    if for_runtime is not None:
        require_runtime(for_runtime)
        asked["for_runtime"] = for_runtime
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    request = Request("prune", asked, data_options, seed, resume, amount.max_drop, prompts)
    load_options = LoadOptions(device, dtype, trust_remote_code, revision)
    calibrates = amount.heads is None or settings.effort != Effort.NONE
    needs_text = calibrates or data is not None

    with (
        claimed(resume),
        working_copy(
            model, tokenizer, load_options, "prune", inplace=inplace, needs_text=needs_text
        ) as working,
    ):
        hooked = working.hooked
        require_unwindowed(hooked, "prune")
        rules = shape_rules(for_runtime, hooked.config_fields()) if for_runtime else None
        heads, gone = amount.named(hooked.layers)
        named = without(hooked.layers, heads) if amount.heads else None
        counts = [] if named else amount.counts(plan_of(hooked.layers).layers, rules)
        if named and rules and not rules.loads(named):
            raise ManyheadsError(
                "the runtime cannot load the shape that these heads leave; let --remove or --keep choose the heads, "
                "or leave out --for"
            )
        text = read_text(request, hooked, calibrates=calibrates, gradient_steps=settings.takes_steps)
        if calibrates:
            announce_fit(hooked, text, settings, searching=bool(amount.max_drop))
        edit = Pruning(
            settings if calibrates else None, named, counts, method, amount.is_uniform(rules), rules
        )
        notices = _notices(hooked, amount, rules, gone, counts)
        return Edited._of(pipeline.run(edit, request, working, text, notices=notices))


def _notices(
    hooked: HookedModel, amount: Amount, rules: ShapeRules | None, gone: list[HeadId], counts: list[int]
) -> list[str]:
    total = len(hooked.heads)
    notices = [f"Already gone, and skipped: {' '.join(map(str, gone))}."] if gone else []
    if amount.share and counts != [round(amount.share * total)]:
        shape = "shape that the runtime loads" if rules else "uniform shape"
        notices.append(f"The nearest {shape} removes {counts[0] / total:.0%} of the heads.")
    if amount.is_uniform(rules) and counts:
        layers = plan_of(hooked.layers).layers
        kv_heads, group = uniform_shapes(layers, rules)[(total - counts[0]) // len(layers)]
        notices += bundled_notice(hooked, dict.fromkeys(hooked.layers, (kv_heads * group, kv_heads)))
    return notices
