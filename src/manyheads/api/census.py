"""The result of `manyheads.inspect`."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.analysis.roles.catalogue import ROLES
from manyheads.analysis.survey import Inspection
from manyheads.api.circuits import FoundCircuit
from manyheads.api.result import Result, with_ids
from manyheads.errors import ManyheadsError
from manyheads.files.atomic import write_file
from manyheads.files.csv_output import write_csv
from manyheads.heads import HeadId, parse_head, require_known
from manyheads.report.page.data import notebook_html, page_html


@dataclass(frozen=True)
class InspectedHead:
    id: str
    roles: list[str]
    scores: dict[str, float]
    chance: dict[str, float | None]
    thresholds: dict[str, float]
    importance: float | None


@dataclass(frozen=True)
class RelationHead:
    head: str
    direction: str
    accuracy: float
    baseline: float  # the accuracy of the best fixed offset...
    offset: int  # ...which is this many words
    count: int


@dataclass(frozen=True)
class CoreferenceHead:
    head: str
    accuracy: float
    baseline: float  # the accuracy of the nearer candidate
    count: int


class Census(Result):
    """Every head's roles, scores and importance. `census["L5H5"]` is one head."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self.heads = [self._describe(head) for head in inspection.heads]
        measured = inspection.measured
        self.syntax = {relation: RelationHead(**with_ids(best)) for relation, best in measured.syntax.items()}
        self.coreference = CoreferenceHead(**with_ids(measured.coreference)) if measured.coreference else None
        circuits = measured.wiring.induction_circuits if measured.wiring else []
        self.induction_circuits = [FoundCircuit(**with_ids(circuit)) for circuit in circuits]
        self.notes = measured.notes

    def __getitem__(self, head: str) -> InspectedHead:
        wanted = parse_head(head)
        require_known([wanted], self._inspection.heads)
        return self.heads[self._inspection.heads.index(wanted)]

    def __repr__(self) -> str:
        return f"<Census of {len(self.heads)} heads of {self._inspection.model}>"

    def with_role(self, role: str) -> list[str]:
        """The ids of the heads that have this role, the clearest case first."""
        if role not in ROLES:
            raise ManyheadsError(f"there is no role {role!r}; the roles are {', '.join(ROLES)}")
        holders = [head for head in self.heads if role in head.roles]
        return [
            head.id
            for head in sorted(holders, key=lambda head: -abs(head.scores[role] - head.thresholds[role]))
        ]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page: one HTML file that works offline."""
        write_file(Path(path), page_html(self._inspection))

    def save_csv(self, path: str | PathLike[str]) -> None:
        """Write one row a head."""
        names = list(dict.fromkeys(name for head in self.heads for name in head.scores))
        rows = (
            [head.id, " ".join(head.roles), head.importance, *map(head.scores.get, names)]
            for head in self.heads
        )
        write_csv(Path(path), ["id", "roles", "importance", *names], rows)

    def _repr_html_(self) -> str:
        return notebook_html(self._inspection)

    def _fields(self) -> dict[str, Any]:
        inspection = self._inspection
        verdicts = inspection.measured.wiring.writes_little if inspection.measured.wiring else {}
        return {
            "model": inspection.model,
            "tokens": inspection.tokens,
            "heads": [vars(head) for head in self.heads],
            "syntax": {relation: vars(best) for relation, best in self.syntax.items()},
            "coreference": vars(self.coreference) if self.coreference else None,
            "induction_circuits": [vars(circuit) for circuit in self.induction_circuits],
            "writes_little": {name: with_ids(verdict) for name, verdict in verdicts.items()},
            "notes": self.notes,
        }

    def _describe(self, head: HeadId) -> InspectedHead:
        measured = self._inspection.measured
        evidence = {role: found[head] for role in ROLES if head in (found := measured.findings.get(role, {}))}
        statistics = {name: values[head] for name, values in measured.statistics.items() if head in values}
        return InspectedHead(
            str(head),
            measured.roles_of(head),
            {role: each.score for role, each in evidence.items()} | statistics,
            {role: each.chance for role, each in evidence.items()},
            {role: each.threshold for role, each in evidence.items()},
            measured.importance.get(head),
        )
