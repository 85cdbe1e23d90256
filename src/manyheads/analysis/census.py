"""Measure every head: its roles, its statistics, its importance and its circuits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from random import Random

from manyheads.analysis.circuits.assembly import Scope, read_wiring, require_circuits
from manyheads.analysis.circuits.likeness import PatternProducts, likeness
from manyheads.analysis.circuits.wiring import Wiring
from manyheads.analysis.importance.methods import Ranker
from manyheads.analysis.importance.ov_norm import writes_little
from manyheads.analysis.reduction import PatternView, Term, mean_scores, require_heads
from manyheads.analysis.roles.bracket import bracket_role
from manyheads.analysis.roles.catalogue import ROLES, STATISTICS
from manyheads.analysis.roles.coreference import coreference_role
from manyheads.analysis.roles.evidence import Findings, UnmeasurableError, judged, unmeasurable_if_refused
from manyheads.analysis.roles.idle import idle_role
from manyheads.analysis.roles.linguistic import CoreferenceScore, RelationScore
from manyheads.analysis.roles.name_movers import name_mover_roles
from manyheads.analysis.roles.rare_token import rare_token_role
from manyheads.analysis.roles.repeats import repeat_probes, repeat_roles
from manyheads.analysis.roles.sink import separator_ids, sink_term
from manyheads.analysis.roles.successor import successor_role
from manyheads.analysis.roles.syntax import syntactic_role
from manyheads.analysis.statistics import pattern_statistics
from manyheads.analysis.tracing.effects import trace_effects
from manyheads.data.probes.grammar import parsed_sentences, pronoun_pairs
from manyheads.data.probes.templates import fits
from manyheads.data.prompts import TokenizedPrompt
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.task import Task
from manyheads.files.coref import CorefExample
from manyheads.files.treebank import Sentence
from manyheads.heads import HeadId
from manyheads.models.batch import Example

_SENTENCES, _PRONOUN_PAIRS = 56, 24


@dataclass(frozen=True)
class CensusOptions:
    """What the user may add to a census. Files take the place of the built-in probes."""

    treebank: Sequence[Sentence] | None = None
    coref: Sequence[CorefExample] | None = None
    methods: Sequence[str] = ()
    questions: Sequence[TokenizedPrompt] = ()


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
    measured = Measurements({}, {})
    _add_probed_roles(measured, tokenizing, seed, CensusOptions())
    return measured.findings


def take_census(
    tokenizing: Tokenizing, examples: Sequence[Example], seed: int, extras: CensusOptions | None = None
) -> Measurements:
    hooked, extras, measured = tokenizing.hooked, extras or CensusOptions(), Measurements({}, {})
    require_heads(hooked)
    ranker, unscorable = Ranker(hooked, examples, seed), Task(hooked).unscorable
    for method in extras.methods:
        ranker.require(method)
    if unscorable:
        measured.notes.append(f"Importance and idleness were not measured: {unscorable}.")
    if extras.questions:
        effects = trace_effects(hooked, extras.questions)
        measured.statistics |= {"direct_effect": effects.direct, "patch_effect": effects.patched}
        measured.notes += effects.notes
    _add_probed_roles(measured, tokenizing, seed, extras)
    measured.findings |= rare_token_role(tokenizing, examples)
    patterns = _add_patterns(measured, tokenizing, examples)
    if not unscorable:
        measured.importance = ranker.scores("fisher")
        measured.findings |= idle_role(ranker.outputs.variation, measured.importance, measured.findings)
        measured.statistics["output_size"] = ranker.outputs.variation

    with _noting(measured, "Circuits were"):
        with unmeasurable_if_refused():
            require_circuits(hooked)
        alike = likeness(patterns.totals, ranker.outputs.covariance)
        wiring = read_wiring(tokenizing, measured.findings, alike, seed, Scope())
        measured.statistics["ov_norm"] = {head: each.ov_norm for head, each in wiring.heads.items()}
        measured.statistics["ov_copying"] = {
            head: each.ov_copying for head, each in wiring.heads.items() if each.ov_copying is not None
        }
        measured.wiring = replace(
            wiring, writes_little=writes_little(measured.statistics, measured.importance)
        )

    # The other two are measured above.
    for method in dict.fromkeys(method for method in extras.methods if method not in ("fisher", "ov-norm")):
        measured.statistics[method] = ranker.scores(method)
    measured.statistics = {name: found for name in STATISTICS if (found := measured.statistics.get(name))}
    return measured


def _add_probed_roles(
    measured: Measurements, tokenizing: Tokenizing, seed: int, extras: CensusOptions
) -> None:
    with _noting(measured, "Positional, duplicate-token and induction heads were"):
        with unmeasurable_if_refused():
            probes = repeat_probes(tokenizing, seed)
        measured.findings |= repeat_roles(tokenizing.hooked, probes)
    with _noting(measured, "Syntax was"):
        sentences = extras.treebank or [
            each
            for each in parsed_sentences(_SENTENCES, Random(seed))
            if fits(tokenizing, tokenizing.encode(each.text))
        ]
        found, measured.syntax, skipped = syntactic_role(tokenizing, sentences)
        measured.findings |= found
        if skipped:
            measured.notes.append(
                f"{skipped:,} of the treebank's {len(sentences):,} sentences are past the model's context and were "
                "left out."
            )
    with _noting(measured, "Coreference was"):
        pronouns = extras.coref or [
            each
            for each in pronoun_pairs(_PRONOUN_PAIRS, Random(seed))
            if fits(tokenizing, tokenizing.encode(each.text))
        ]
        found, measured.coreference, skipped = coreference_role(tokenizing, pronouns)
        measured.findings |= found
        if skipped:
            measured.notes.append(
                f"{skipped:,} of {len(pronouns):,} pronouns were left out: the text is past the model's context, or "
                "the pronoun cannot see both candidates."
            )
    for what, role in (
        ("Bracket matching was", bracket_role),
        ("Name movers were", name_mover_roles),
        ("Successor heads were", successor_role),
    ):
        with _noting(measured, what):
            measured.findings |= role(tokenizing, Random(seed))


def _add_patterns(
    measured: Measurements, tokenizing: Tokenizing, examples: Sequence[Example]
) -> PatternProducts:
    hooked, separators, products = tokenizing.hooked, separator_ids(tokenizing), PatternProducts(tokenizing)

    def reduce(view: PatternView) -> Iterator[tuple[str, Term]]:
        products.add(view)
        yield from pattern_statistics(view)
        yield "sink", sink_term(view, separators)

    means = mean_scores(hooked, hooked.batches(sorted(examples, key=len)), "Patterns", reduce)
    measured.findings["sink"] = judged(means["sink"], 0.0)
    measured.statistics |= {name: means[name].by_head for name in STATISTICS if name in means}
    return products


@contextmanager
def _noting(measured: Measurements, what: str) -> Iterator[None]:
    try:
        yield
    except UnmeasurableError as reason:
        measured.notes.append(f"{what} not measured: {reason}.")
