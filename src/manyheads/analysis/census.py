"""Measure every head: its roles, its statistics and its importance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from manyheads.analysis.circuits.wiring import Wiring
from manyheads.analysis.importance.fisher import fisher
from manyheads.analysis.outputs import head_outputs
from manyheads.analysis.reduction import Term, View, mean_scores
from manyheads.analysis.roles.catalogue import ROLES, STATISTICS
from manyheads.analysis.roles.evidence import Findings, judged
from manyheads.analysis.roles.idle import idle_role
from manyheads.analysis.roles.linguistic import CoreferenceScore, RelationScore
from manyheads.analysis.roles.rare_token import rare_token_role
from manyheads.analysis.roles.repeats import repeat_probes, repeat_roles
from manyheads.analysis.roles.sink import separator_ids, sink_term
from manyheads.analysis.statistics import pattern_statistics
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Example
from manyheads.shapes.ids import HeadId
from manyheads.tasks.task import Task


@dataclass
class Measurements:
    findings: Findings
    statistics: dict[str, dict[HeadId, float]]
    importance: dict[HeadId, float] = field(default_factory=dict)  # empty if it cannot be measured
    notes: list[str] = field(default_factory=list)
    wiring: Wiring | None = None  # None where the weights cannot be read
    syntax: dict[str, RelationScore] = field(default_factory=dict)  # by relation, the most frequent first
    coreference: CoreferenceScore | None = None

    def roles_of(self, head: HeadId) -> list[str]:
        return [
            role for role in ROLES if head in self.findings.get(role, ()) and self.findings[role][head].earned
        ]


def probe_roles(tokenizing: Tokenizing, seed: int) -> Findings:
    """Only the roles that are measured on built-in probes, and so need no text."""
    return repeat_roles(tokenizing.subject, repeat_probes(tokenizing, seed))


def take_census(tokenizing: Tokenizing, examples: Sequence[Example], seed: int) -> Measurements:
    subject = tokenizing.subject
    separators = separator_ids(tokenizing)

    def reduce(view: View) -> Iterator[tuple[str, Term]]:
        yield from pattern_statistics(view)
        yield "sink", sink_term(view, separators)

    findings = probe_roles(tokenizing, seed)
    findings |= rare_token_role(tokenizing, examples)
    means = mean_scores(subject, subject.batches(sorted(examples, key=len)), "Patterns", reduce)
    findings["sink"] = judged(means["sink"], 0.0)
    measured = Measurements(findings, {name: means[name].by_head for name in STATISTICS if name in means})

    task = Task(subject)
    if task.unscorable:
        measured.notes.append(f"Importance and idleness were not measured: {task.unscorable}.")
        return measured
    batches = subject.batches(sorted(task.posed(examples, seed), key=len))
    outputs = head_outputs(subject, batches)
    measured.importance = fisher(task, batches, outputs.means, seed)
    measured.findings |= idle_role(outputs.variation, measured.importance, measured.findings)
    return measured
