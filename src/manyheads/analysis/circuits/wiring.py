"""All that is known of a model's circuits, as plain data that no longer holds the model."""

from dataclasses import dataclass, field

from manyheads.heads import HeadId

# The inputs through which a later head can read an earlier one.
PORTS = ("q", "k", "v")


@dataclass(frozen=True)
class Partner:
    head: HeadId
    score: float


@dataclass(frozen=True)
class HeadCircuit:
    ov_norm: float
    ov_copying: float | None  # from -1 to 1; None without an unembedding
    qk_spectrum: list[float]  # singular values, largest first
    ov_spectrum: list[float]
    looks_for: list[tuple[str, str]]  # a query token, and the key token that it scores highest
    writes: list[tuple[str, str]]  # an attended token, and the token whose logit that raises most
    # By port, strongest first: the earlier heads that it reads, and the later heads that read it.
    composes_with: dict[str, list[Partner]] = field(default_factory=dict)
    feeds: dict[str, list[Partner]] = field(default_factory=dict)
    suppresses: list[tuple[str, str]] = field(default_factory=list)  # as `writes`, for the logit lowered most
    # The share of attended words that are themselves among the ten raised most, and among the ten lowered most.
    promotes_attended: float | None = None
    suppresses_attended: float | None = None


@dataclass(frozen=True)
class InductionCircuit:
    """A previous-token head that feeds an induction head's keys."""

    upstream: HeadId
    downstream: HeadId
    composition: float
    induction: float  # the downstream head's score...
    ablated: float  # ...and the same with the upstream head mean-ablated
    confirmed: bool


@dataclass(frozen=True)
class Likeness:
    """Cosines between each pair of one layer's heads, as [heads, heads] in the order of `heads`."""

    heads: list[HeadId]
    pattern: list[list[float]]  # of their weights, leaving out the first token and separators
    output: list[list[float]]  # of what they add to the residual stream, less its mean


@dataclass(frozen=True)
class WritesLittle:
    """How well "a head that writes little can go" holds, for one measure of what a head writes."""

    spearman: float  # between that measure and importance
    quiet: int  # the number of heads in the quarter that writes least
    unimportant: int  # how many of those are also in the least important quarter; chance is a quarter of them
    exception: HeadId  # the most important of them...
    exception_rank: int  # ...and its place among all heads, where 1 is the most important


@dataclass(frozen=True)
class Wiring:
    heads: dict[HeadId, HeadCircuit]
    chance: float  # of every composition score
    induction_circuits: list[InductionCircuit]  # the largest fall first
    likeness: dict[str, Likeness]  # by layer name, for the layers that have heads
    # By the name of the statistic that measures writing: `ov_norm` or `output_size`. Empty without importance.
    writes_little: dict[str, WritesLittle]
    notes: list[str]  # what is approximate for this model
