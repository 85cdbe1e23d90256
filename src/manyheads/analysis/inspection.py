"""All that `inspect` learned about a model, as plain data that no longer holds the model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyheads.analysis.circuits.wiring import Wiring
from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.shown import ShownText
from manyheads.heads import HeadId
from manyheads.plan import LayerPlan, Plan


@dataclass(frozen=True)
class Evidence:
    """A role's score for one head, with what it takes to judge it."""

    score: float
    chance: float | None
    threshold: float
    earned: bool
    detail: str = ""
    withheld: str = ""  # why a head that passes the threshold lacks the label all the same


# By role, then by head. A role that cannot apply to a head has no entry for it.
Findings = dict[str, dict[HeadId, Evidence]]


@dataclass(frozen=True)
class RelationScore:
    """The best head for a dependency relation."""

    head: HeadId
    direction: str  # to_governor or to_dependent
    accuracy: float
    baseline: float  # the accuracy of the best fixed offset in that direction
    offset: int  # that offset, in words
    count: int  # of the arcs scored


@dataclass(frozen=True)
class CoreferenceScore:
    head: HeadId
    accuracy: float
    baseline: float  # the accuracy of choosing the nearer candidate
    count: int  # of the pronouns scored


@dataclass(frozen=True)
class Passage:
    """A place in a text where a head matters."""

    tokens: list[str]  # they join to the text
    query: int  # an index into `tokens`: the token that looks
    key: int  # the token that it looks at most
    attention: float
    effect: float | None  # the rise in the loss, in nats, when the head is replaced by its mean
    promotes: list[str]
    answer: str | None = None  # the right prediction at the query
    output_start: int | None = None  # in cross-attention: the source and an arrow come before this token
    suppresses: list[str] = field(default_factory=list)


@dataclass
class Measurements:
    findings: Findings = field(default_factory=dict)
    statistics: dict[str, dict[HeadId, float]] = field(default_factory=dict)
    importance: dict[HeadId, float] = field(default_factory=dict)  # empty if it cannot be measured
    notes: list[str] = field(default_factory=list)
    wiring: Wiring | None = None  # None where the weights cannot be read
    syntax: dict[str, RelationScore] = field(default_factory=dict)  # by relation, the most frequent first
    coreference: CoreferenceScore | None = None
    examples: dict[HeadId, list[Passage]] = field(default_factory=dict)  # their effects are estimates

    def evidence_for(self, head: HeadId) -> dict[str, Evidence]:
        """By role, for the roles that were measured on this head."""
        return {role: self.findings[role][head] for role in ROLES if head in self.findings.get(role, {})}

    def roles_of(self, head: HeadId) -> list[str]:
        return [role for role, evidence in self.evidence_for(head).items() if evidence.earned]

    def heads_with(self, role: str) -> list[HeadId]:
        """The heads that have the role, the clearest case first."""
        found = self.findings.get(role, {})
        earned = [head for head, evidence in found.items() if evidence.earned]
        return sorted(earned, key=lambda head: -abs(found[head].score - found[head].threshold))


@dataclass(frozen=True)
class LayerOutline:
    name: str
    stack: str
    heads: list[HeadId]
    causal: bool
    plan: LayerPlan


@dataclass(frozen=True)
class Inspection:
    model: str
    kind: str
    config: dict[str, Any]
    layers: list[LayerOutline]
    tokens: int  # of text measured
    built_in_text: bool
    measured: Measurements
    texts: list[tuple[ShownText, dict[str, NDArray[np.uint8]]]]
    medium: str = "text"
    data_left_out: bool = False  # the user gave data, and did not ask for the page to show it

    @property
    def heads(self) -> list[HeadId]:
        return [head for layer in self.layers for head in layer.heads]

    @property
    def plan(self) -> Plan:
        return Plan(tuple(layer.plan for layer in self.layers))
