"""The result of an edit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyheads.api.result import Result, head_row, require_plottable
from manyheads.edit.journal import Journal
from manyheads.edit.pipeline import Finished
from manyheads.edit.shapes import groups_of
from manyheads.evaluation.profile import Profile
from manyheads.heads import parse_head
from manyheads.launch import is_main_process
from manyheads.models.kinds import auto_class_name
from manyheads.models.media import Medium
from manyheads.plan import read_record
from manyheads.report.card import card_files
from manyheads.report.outcomes import CURVE_TITLE, KEPT_HEADER, curve_image, kept_rows
from manyheads.report.profiles import change_table, sample_rows
from manyheads.report.tables import html_image, html_table
from manyheads.runtimes.transformers.companions import Companions
from manyheads.runtimes.transformers.saving import save_checkpoint

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False, eq=False)
class Edited(Result):
    """An edited transformers model, with its figures before and after on text kept out of the fitting."""

    model: Any
    tokenizer: Any
    format: str  # "stock" or "bundled"
    before: Profile
    after: Profile
    groups: list[list[list[str]]]  # for each layer, the heads that share each KV head
    notes: list[str]
    warnings: list[str]

    # The outcome of `prune`.
    removed: list[str] = field(default_factory=list)
    removed_specialists: dict[str, list[str]] = field(default_factory=dict)  # by role

    # The outcome of `window`.
    windows: dict[str, int | None] | None = (
        None  # the recent tokens that each head keeps exactly, or None for all
    )
    bits: dict[str, list[int] | None] | None = None  # of the keys and values beyond them
    curve: list[dict[str, Any]] | None = None  # divergence against the cache
    context: int | None = None  # the length that the cache was counted at

    _outcome: Sequence[str] = ()  # the names of the fields that this edit set
    _inputs: Sequence[Path] = ()
    _companions: Companions | None = None
    _journal: Journal = field(default_factory=Journal)
    _reads_text: bool = True

    @classmethod
    def _of(cls, finished: Finished) -> "Edited":
        hooked = finished.working.hooked
        return cls(
            model=finished.model,
            tokenizer=hooked.tokenizer,
            format=finished.format,
            before=finished.before,
            after=finished.after,
            groups=[
                [[str(layer.heads[index]) for index in group] for group in groups_of(layer.kv_of_head)]
                for layer in hooked.layers
            ],
            notes=finished.notes,
            warnings=finished.warnings,
            **finished.outcome,
            _outcome=list(finished.outcome),
            _inputs=finished.inputs,
            _companions=finished.working.companions,
            _journal=finished.journal,
            _reads_text=hooked.medium == Medium.TEXT,
        )

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint that transformers loads without manyheads, and check that it does.

        Of several launched processes, only the first writes.
        """
        if not is_main_process():
            return
        record = read_record(self.model.config) or {}
        save_checkpoint(
            self.model,
            self.tokenizer,
            card_files(record, auto_class_name(self.model), self.format, self._reads_text),
            Path(folder),
            overwrite=overwrite,
            sources=self._inputs,
            companions=self._companions,
        )
        self._journal.discard()

    def plot(self, what: str = "kv_head") -> "Figure":
        """A map of the heads by layer. `what` is "kv_head", or after `window` also "window" and "curve"."""
        # matplotlib is slow to import.
        from manyheads.report.plots.cache_curve import cache_curve_plot
        from manyheads.report.plots.figures import head_map

        extras = {"window": self.windows, "curve": self.curve}
        require_plottable(what, ["kv_head", *(name for name in extras if extras[name])])
        if what == "curve":
            return cache_curve_plot(self.curve or [], self.after.context or 0)
        values = {row["id"]: row[what] for row in self._rows()}
        if what == "window":
            seen = {head: tokens or self.context for head, tokens in values.items()}
            return head_map(seen, "Tokens seen", "How far back each head sees", log=True)
        return head_map(values, "KV head", "The KV head that each head reads; removed heads are grey")

    def __repr__(self) -> str:
        after, before = self.after, self.before
        return (
            f"<Edited: {after.heads} of {before.heads} heads, {after.kv_heads} of {before.kv_heads} KV heads>"
        )

    def _repr_html_(self) -> str:
        profiles = [vars(self.before), vars(self.after)]
        html = html_table(*change_table(*profiles), [*self.warnings, *self.notes])
        if kept := kept_rows(self._fields()):
            html += html_table(KEPT_HEADER, kept)
        if image := curve_image(self._fields()):
            html += html_image(image, CURVE_TITLE)
        if samples := sample_rows(profiles):
            html += html_table(["Prompt", "Before", "After"], samples)
        return html

    def _fields(self) -> dict[str, Any]:
        names = ["removed", "removed_specialists", "groups", "format", "notes", "warnings", *self._outcome]
        return {name: getattr(self, name) for name in names} | {
            "before": vars(self.before),
            "after": vars(self.after),
        }

    def _rows(self) -> list[dict[str, Any]]:
        """A row for each head that the model had before this edit."""
        kv_heads = {
            head: index for layer in self.groups for index, group in enumerate(layer) for head in group
        }
        rows = []
        for head in sorted([*kv_heads, *self.removed], key=parse_head):
            values = {"kept": head in kv_heads, "kv_head": kv_heads.get(head)}
            if self.windows is not None:
                values["window"] = self.windows.get(head)
            rows.append(head_row(head, values))
        return rows
