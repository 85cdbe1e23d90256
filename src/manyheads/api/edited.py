"""The result of an edit."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyheads.api.result import Result, head_row, require_plottable
from manyheads.edit.journal import discard_journal
from manyheads.edit.lock import FolderInUse, claimed
from manyheads.edit.session import EditSession
from manyheads.edit.shapes import groups_of
from manyheads.evaluation.profile import Profile
from manyheads.heads import parse_head
from manyheads.launch import is_main_process
from manyheads.models.kinds import auto_class_name
from manyheads.models.media import Medium
from manyheads.plan import read_record
from manyheads.report.card import model_card
from manyheads.report.profiles import profile_rows, sample_rows
from manyheads.report.tables import html_table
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
    removed: list[str]
    removed_specialists: dict[str, list[str]]  # by role
    groups: list[list[list[str]]]  # for each layer, the heads that share each KV head
    notes: list[str]
    warnings: list[str]
    windows: dict[str, int | None] | None = (
        None  # after `window`: the tokens that each head sees, or None for all
    )
    context: int | None = None  # after `window`: the length that its cache was counted at
    _inputs: Sequence[Path] = ()
    _companions: dict[str, Path] = field(default_factory=dict)
    _journal: Path | None = None
    _reads_text: bool = True

    @classmethod
    def _of(
        cls,
        session: EditSession,
        before: Profile,
        after: Profile,
        *,
        removed: Sequence[str] = (),
        specialists: dict[str, list[str]] | None = None,
        windows: dict[str, int | None] | None = None,
        context: int | None = None,
    ) -> "Edited":
        """End the session: its working copy becomes the finished model."""
        hooked = session.working.hooked
        warnings = session.warnings(before, after)
        groups = [
            [[str(layer.heads[index]) for index in group] for group in groups_of(layer.kv_of_head)]
            for layer in hooked.layers
        ]
        outcome: dict[str, Any] = {
            "removed": list(removed),
            "before": vars(before),
            "after": vars(after),
            "warnings": warnings,
        }
        if windows is not None:
            outcome |= {"windows": windows, "context": context}
        model, checkpoint_format = session.finish(outcome)
        return cls(
            model=model,
            tokenizer=hooked.tokenizer,
            format=checkpoint_format,
            before=before,
            after=after,
            removed=list(removed),
            removed_specialists=specialists or {},
            groups=groups,
            notes=list(dict.fromkeys(session.notes)),
            warnings=warnings,
            windows=windows,
            context=context,
            _inputs=session.input_paths(),
            _companions=session.working.companions,
            _journal=None if session.resume is None else Path(session.resume).resolve(),
            _reads_text=hooked.medium == Medium.TEXT,
        )

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint that transformers loads without manyheads, and check that it does.

        Of several launched processes, only the first writes.
        """
        record = read_record(self.model.config) or {}
        card = model_card(record, auto_class_name(self.model), self.format, self._reads_text)
        if not is_main_process():
            return
        save_checkpoint(
            self.model,
            self.tokenizer,
            card,
            Path(folder),
            overwrite=overwrite,
            sources=self._inputs,
            companions=self._companions,
        )
        if self._journal and self._journal.exists():
            # Another run may have taken the folder over since this edit ended.
            with suppress(FolderInUse), claimed(self._journal):
                discard_journal(self._journal)

    def plot(self, what: str = "kv_head") -> "Figure":
        """A map of the heads by layer. `what` is "kv_head", or after `window` also "window"."""
        from manyheads.report.plots.figures import head_map  # matplotlib is slow to import

        require_plottable(what, ["kv_head"] if self.windows is None else ["kv_head", "window"])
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
        html = html_table(["", "Before", "After"], profile_rows(profiles), [*self.warnings, *self.notes])
        samples = sample_rows(profiles)
        return html + html_table(["Prompt", "Before", "After"], samples, []) if samples else html

    def _fields(self) -> dict[str, Any]:
        names = ["removed", "removed_specialists", "groups", "format", "notes", "warnings"]
        if self.windows is not None:
            names += ["windows", "context"]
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
