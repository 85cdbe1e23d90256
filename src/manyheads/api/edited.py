"""The result of an edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.api.result import Result
from manyheads.checkpoints.saving import save_checkpoint
from manyheads.edit.journal import discard_journal
from manyheads.edit.pruning.amount import groups_of
from manyheads.edit.session import EditSession
from manyheads.evaluation.profile import Profile, collapse_warnings
from manyheads.launch import is_main_process
from manyheads.models.kinds import auto_class_name
from manyheads.record import read_record
from manyheads.report.card import model_card
from manyheads.report.profiles import profile_rows
from manyheads.report.tables import html_table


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
    _source: Path | None = None
    _journal: Path | None = None

    @classmethod
    def of(
        cls,
        session: EditSession,
        before: Profile,
        after: Profile,
        *,
        removed: Sequence[str] = (),
        specialists: dict[str, list[str]] | None = None,
    ) -> "Edited":
        """End the session: its working copy becomes the finished model."""
        hooked = session.working.hooked
        warnings = collapse_warnings(before, after)
        groups = [
            [[str(layer.heads[index]) for index in group] for group in groups_of(layer.kv_of_head)]
            for layer in hooked.layers
        ]
        outcome = {
            "removed": list(removed),
            "before": vars(before),
            "after": vars(after),
            "warnings": warnings,
        }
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
            notes=session.notes,
            warnings=warnings,
            _source=Path(hooked.name).resolve() if Path(hooked.name).is_dir() else None,
            _journal=None if session.resume is None else Path(session.resume),
        )

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint that transformers loads without manyheads, and check that it does.

        Of several launched processes, only the first writes.
        """
        card = model_card(read_record(self.model.config) or {}, auto_class_name(self.model), self.format)
        sources = [self._source] if self._source else []
        if is_main_process():
            save_checkpoint(
                self.model, self.tokenizer, card, Path(folder), overwrite=overwrite, sources=sources
            )
            if self._journal:
                discard_journal(self._journal)

    def __repr__(self) -> str:
        after, before = self.after, self.before
        return (
            f"<Edited: {after.heads} of {before.heads} heads, {after.kv_heads} of {before.kv_heads} KV heads>"
        )

    def _repr_html_(self) -> str:
        rows = profile_rows([vars(self.before), vars(self.after)])
        return html_table(["", "Before", "After"], rows, [*self.warnings, *self.notes])

    def _fields(self) -> dict[str, Any]:
        names = "removed", "removed_specialists", "groups", "format", "notes", "warnings"
        return {name: getattr(self, name) for name in names} | {
            "before": vars(self.before),
            "after": vars(self.after),
        }
