"""`manyheads.prune`."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from manyheads.analysis.census import probe_roles
from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.budget import Budget
from manyheads.edit.fit.layerwise import apply_plan
from manyheads.edit.lock import claimed
from manyheads.edit.notices import bundled_notice, require_unwindowed
from manyheads.edit.pruning.amount import Amount
from manyheads.edit.pruning.choosing import Chooser
from manyheads.edit.pruning.learned_gates import gated_order
from manyheads.edit.pruning.removal import prune_within, require_loadable_without, without
from manyheads.edit.session import EditSession
from manyheads.edit.settings import Effort, FitSettings
from manyheads.edit.shapes import uniform_shapes
from manyheads.edit.working_copy import working_copy
from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Columns
from manyheads.heads import HeadId
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource
from manyheads.models.media import Medium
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

    `fit` is "none" to slice only, "quick" to repair in closed form, or "full" to add gradient steps. `resume`
    names a folder that holds finished stages until the result is saved, so that an interrupted call can go on.
    `for_runtime` is "llama.cpp" or "vllm", to choose among the shapes that this runtime loads.
    """
    amount = Amount.parse(remove, keep, remove_heads, max_drop, uniform)
    settings = FitSettings.of(fit)
    if method not in ("surgeon", "gates"):
        raise ManyheadsError(f"--method is surgeon or gates, not {method!r}")
    if method == "gates" and (uniform or for_runtime or amount.heads or amount.max_drop):
        raise ManyheadsError(
            "--method gates learns toward a count, so it takes --remove or --keep, and no --uniform or --for"
        )
    request = amount.request() | {"method": method, "fit": settings.effort, "seed": seed}
    if for_runtime is not None:
        require_runtime(for_runtime)
        request["for_runtime"] = for_runtime
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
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
        heads = hooked.heads
        named, gone = amount.named(hooked.layers)
        counts = [] if amount.heads else amount.counts(hooked.layers, rules)
        if rules and amount.heads:
            require_loadable_without(named, hooked.layers, rules)
        session = EditSession(working, "prune", request, data_options, seed, resume)
        session.read_text(required=calibrates)
        _note_request(session, amount, rules, gone, counts)
        if calibrates:
            session.plan_fit(settings, searching=bool(amount.max_drop))
        before = session.measure_before()
        budget = Budget(session, before, amount.max_drop) if amount.max_drop else None
        specialists = _specialists(hooked, seed)

        # Calibrate, choose the heads, remove them, and fit what remains.
        fitter = session.calibrate(settings) if calibrates else None
        if fitter is None:
            apply_plan(hooked, without(named))
        elif amount.heads:
            fitter.fit(without(named), settings.effort if named else Effort.NONE)
        elif method == "gates":
            fitter.fit(without(gated_order(fitter, counts[0])[: counts[0]]), settings.effort)
        else:
            chooser = Chooser(
                fitter, repaired=settings.effort != Effort.NONE, uniform=amount.is_uniform(rules), rules=rules
            )
            if budget:
                prune_within(budget, counts, chooser, fitter)
                session.notes += budget.notes()
            else:
                fitter.fit(without(chooser.heads(counts[0])), settings.effort)

        removed = [str(head) for head in heads if head not in hooked.heads]
        if amount.max_drop and not removed:
            session.notes.append("No head can go within this budget.")
        lost = {role: [head for head in holders if head in removed] for role, holders in specialists.items()}
        lost = {role: holders for role, holders in lost.items() if holders}
        return Edited._of(session, before, session.measure_after(), removed=removed, specialists=lost)


def _note_request(
    session: EditSession, amount: Amount, rules: ShapeRules | None, gone: list[HeadId], counts: list[int]
) -> None:
    hooked = session.working.hooked
    total = len(hooked.heads)
    if gone:
        session.notes.append(f"Already gone, and skipped: {' '.join(map(str, gone))}.")
    if amount.share and counts != [round(amount.share * total)]:
        shape = "shape that the runtime loads" if rules else "uniform shape"
        session.announce(f"The nearest {shape} removes {counts[0] / total:.0%} of the heads.")
    if amount.is_uniform(rules) and counts:
        kv_heads, group = uniform_shapes(hooked.layers, rules)[(total - counts[0]) // len(hooked.layers)]
        if notice := bundled_notice(hooked, dict.fromkeys(hooked.layers, (kv_heads * group, kv_heads))):
            session.announce(notice)


def _specialists(hooked: HookedModel, seed: int) -> dict[str, list[str]]:
    """The heads that hold each role."""
    reads_text = hooked.tokenizer is not None and hooked.medium == Medium.TEXT
    findings = probe_roles(Tokenizing(hooked), seed) if reads_text else {}
    return {role: [str(head) for head in found if found[head].earned] for role, found in findings.items()}
