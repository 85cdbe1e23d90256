"""`manyheads.prune`."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from manyheads.analysis.census import probe_roles
from manyheads.api.edited import Edited
from manyheads.checkpoints.formats import has_stock_uniform_shape
from manyheads.data.corpus import DataOptions
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.fit.layerwise import apply_plan
from manyheads.edit.pruning.amount import Amount
from manyheads.edit.pruning.choosing import Chooser
from manyheads.edit.pruning.learned_gates import gated_order
from manyheads.edit.pruning.removal import drop_measure, prune_within, without
from manyheads.edit.session import EditSession
from manyheads.edit.settings import Effort, FitSettings
from manyheads.edit.working_copy import working_copy
from manyheads.errors import ManyheadsError
from manyheads.files.records import Columns
from manyheads.heads import HeadId
from manyheads.models.loading import LoadOptions
from manyheads.models.model import HookedModel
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
    fit: str | FitSettings = "full",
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
    amount = Amount.parse(remove, keep, remove_heads, max_drop, uniform)
    settings = FitSettings.of(fit)
    if method not in ("surgeon", "gates"):
        raise ManyheadsError(f"--method is surgeon or gates, not {method!r}")
    if method == "gates" and (uniform or amount.heads or amount.max_drop):
        raise ManyheadsError(
            "--method gates learns toward a count, so it takes --remove or --keep, and no --uniform"
        )
    request = amount.request() | {"method": method, "fit": settings.effort, "seed": seed}
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context)
    load_options = LoadOptions(device, dtype, trust_remote_code)
    calibrates = amount.heads is None or settings.effort != Effort.NONE
    needs_text = calibrates or data is not None

    with working_copy(
        model, tokenizer, load_options, "prune", inplace=inplace, needs_text=needs_text
    ) as working:
        hooked = working.hooked
        heads = hooked.heads
        named, gone = amount.named(hooked.layers)
        counts = [] if amount.heads else amount.counts(hooked.layers)
        session = EditSession(working, "prune", request, data_options, seed, resume)
        session.notes += _notes_on_request(hooked, amount, gone, counts)
        session.read_text(required=calibrates)
        before = session.measure_before()
        drop = drop_measure(session, before) if amount.max_drop else None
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
            chooser = Chooser(fitter, repaired=settings.effort != Effort.NONE, uniform=uniform)
            if drop and amount.max_drop:
                prune_within(amount.max_drop, drop, counts, chooser, fitter)
            else:
                fitter.fit(without(chooser.heads(counts[0])), settings.effort)

        removed = [str(head) for head in heads if head not in hooked.heads]
        if amount.max_drop and not removed:
            session.notes.append("No head can go within this budget.")
        lost = {role: [head for head in holders if head in removed] for role, holders in specialists.items()}
        lost = {role: holders for role, holders in lost.items() if holders}
        return Edited.of(session, before, session.measure_after(), removed=removed, specialists=lost)


def _notes_on_request(
    hooked: HookedModel, amount: Amount, gone: list[HeadId], counts: list[int]
) -> list[str]:
    notes = []
    if gone:
        notes.append(f"Already gone, and skipped: {' '.join(map(str, gone))}.")
    if amount.share and counts != [round(amount.share * len(hooked.heads))]:
        notes.append(f"The nearest uniform shape removes {counts[0] / len(hooked.heads):.0%} of the heads.")
    if amount.uniform and not has_stock_uniform_shape(hooked.model):
        notes.append(
            "This family's config cannot state fewer heads, so even a uniform shape needs the bundled file."
        )
    return notes


def _specialists(hooked: HookedModel, seed: int) -> dict[str, list[str]]:
    """The heads that hold each role."""
    findings = probe_roles(Tokenizing(hooked), seed) if hooked.tokenizer is not None else {}
    return {role: [str(head) for head in found if found[head].earned] for role, found in findings.items()}
