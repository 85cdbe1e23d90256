"""`manyheads.prune`."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any

from manyheads.analysis.census import probe_roles
from manyheads.api.edited import Edited
from manyheads.checkpoints.formats import has_stock_uniform_shape
from manyheads.data.corpus import DataOptions
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.fit.fitter import Fit
from manyheads.edit.fit.layerwise import apply_plan
from manyheads.edit.pruning.amount import Amount
from manyheads.edit.pruning.learned_gates import gated_order
from manyheads.edit.pruning.removal import Chooser, prune_within, without
from manyheads.edit.session import EditSession
from manyheads.edit.working_copy import working_copy
from manyheads.errors import ManyheadsError
from manyheads.evaluation.profile import Profile
from manyheads.evaluation.quality import measure_quality
from manyheads.files.records import Columns
from manyheads.heads import HeadId
from manyheads.models.loading import LoadOptions
from manyheads.models.opening import ModelSource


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
    fit: str = "full",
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
    """Physically remove heads: a share, all but `keep`, those named, or as many as `max_drop` allows.

    `fit` is "none" to slice only, "quick" to repair in closed form, or "full" to add gradient steps. `resume`
    names a folder that holds finished stages until the result is saved, so that an interrupted call can go on.
    """
    amount, effort = Amount.parse(remove, keep, remove_heads, max_drop, uniform), Fit.named(fit)
    if method not in ("surgeon", "gates"):
        raise ManyheadsError(f"--method is surgeon or gates, not {method!r}")
    if method == "gates" and (uniform or amount.heads or amount.max_drop):
        raise ManyheadsError(
            "--method gates learns toward a count, so it takes --remove or --keep, and no --uniform"
        )
    data_options = DataOptions(
        data, Columns(column, pair_column, target_column, label_column), tokens, context
    )
    only_slices = amount.heads is not None and effort == Fit.NONE
    settings = amount.settings() | {"method": method, "fit": fit, "seed": seed}
    load_options, needs_text = (
        LoadOptions(device, dtype, trust_remote_code),
        not only_slices or data is not None,
    )
    with working_copy(
        model, tokenizer, load_options, "prune", inplace=inplace, needs_text=needs_text
    ) as working:
        hooked, session = (
            working.hooked,
            EditSession(working, "prune", settings, data_options, effort, seed, resume),
        )
        heads = hooked.heads
        named, gone = amount.named(hooked.layers)
        counts = [] if amount.heads else amount.counts(hooked.layers)
        if not only_slices:
            session.require_calibration()
        session.notes += _notes_on_request(session, amount, gone, counts)

        before = session.begin()
        drop = _drop_measure(session, before) if amount.max_drop else None
        specialists = _specialists(session)
        if only_slices:
            apply_plan(hooked, without(named))
        elif amount.heads:
            session.fitter.apply(without(named), effort if named else Fit.NONE)
        elif method == "gates":
            session.fitter.apply(without(gated_order(session.fitter, counts[0])[: counts[0]]), effort)
        else:
            chooser = Chooser(session.fitter, repaired=effort != Fit.NONE, uniform=uniform)
            if drop and amount.max_drop:
                prune_within(amount.max_drop, drop, counts, chooser, session.fitter, effort)
            else:
                session.fitter.apply(without(set(chooser.heads(counts[0]))), effort)

        kept = set(hooked.heads)
        removed = [str(head) for head in heads if head not in kept]
        if amount.max_drop and not removed:
            session.notes.append("No head can go within this budget.")
        lost = {
            role: ids
            for role, holders in specialists.items()
            if (ids := [str(head) for head in holders if head not in kept])
        }
        return session.finish(before, removed, lost)


def _notes_on_request(
    session: EditSession, amount: Amount, gone: list[HeadId], counts: list[int]
) -> list[str]:
    hooked, notes = session.working.hooked, []
    if gone:
        notes.append(f"Already gone, and skipped: {' '.join(map(str, gone))}.")
    if amount.share and counts != [round(amount.share * len(hooked.heads))]:
        notes.append(f"The nearest uniform shape removes {counts[0] / len(hooked.heads):.0%} of the heads.")
    if amount.uniform and not has_stock_uniform_shape(hooked.model):
        notes.append(
            "This family's config cannot state fewer heads, so even a uniform shape needs the bundled file."
        )
    return notes


def _specialists(session: EditSession) -> dict[str, list[HeadId]]:
    hooked = session.working.hooked
    if hooked.tokenizer is None:
        return {}
    findings = probe_roles(Tokenizing(hooked), session.seed)
    return {
        role: [head for head, evidence in found.items() if evidence.earned]
        for role, found in findings.items()
    }


def _drop_measure(session: EditSession, before: Profile) -> Callable[[], float]:
    """How much worse the model now is: a rise in perplexity, or points of accuracy or agreement."""
    if not session.reference:
        raise ManyheadsError(
            "--max-drop needs text to keep out of the fitting, and the data is too short; give more"
        )
    if before.agreement is None:
        raise ManyheadsError(
            f"--max-drop counts perplexity, accuracy or agreement, and a {session.working.hooked.kind} has none; "
            "use --remove or --keep"
        )

    def drop() -> float:
        session.working.round_to_stored()
        now = measure_quality(session.task, session.reference, copying=False)
        if before.perplexity and now.perplexity:
            return now.perplexity / before.perplexity - 1
        if before.accuracy is not None and now.accuracy is not None:
            return before.accuracy - now.accuracy
        return 1 - (now.agreement or 0)

    return drop
