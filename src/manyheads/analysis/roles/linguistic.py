"""The best head for each dependency relation and for coreference, as plain data."""

from dataclasses import dataclass

from manyheads.heads import HeadId


@dataclass(frozen=True)
class RelationScore:
    head: HeadId
    direction: str  # to_governor or to_dependent
    accuracy: float
    baseline: float  # the accuracy of the best fixed offset in that direction...
    offset: int  # ...which is this many words
    count: int  # of the arcs scored


@dataclass(frozen=True)
class CoreferenceScore:
    head: HeadId
    accuracy: float
    baseline: float  # the accuracy of choosing the nearer candidate
    count: int  # of the pronouns scored
