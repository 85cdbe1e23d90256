"""Measure every head: its statistics, its importance, its roles and its circuits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name

from manyheads.analysis.circuits.assembly import CircuitOptions, read_wiring, require_circuits
from manyheads.analysis.circuits.wiring import Likeness
from manyheads.analysis.importance.ov_norm import writes_little
from manyheads.analysis.importance.ranker import Ranker, require_rankable
from manyheads.analysis.importance.registry import DEFAULT_METHOD, statistic_name
from manyheads.analysis.inspection import Findings, Measurements
from manyheads.analysis.precision import fast_products
from manyheads.analysis.reduction import mean_scores, require_heads
from manyheads.analysis.roles.evidence import RoleContext, UnmeasurableError
from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.statistics import all_statistics, pattern_statistics, separator_ids
from manyheads.analysis.text_pass import measure_text
from manyheads.analysis.tracing.effects import trace_effects
from manyheads.data.prompts import TokenizedPrompt
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.tables.coref import CorefExample
from manyheads.files.text.treebank import Sentence
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel


@dataclass(frozen=True)
class CensusOptions:
    """What the user may add to a census. Files take the place of the built-in probes."""

    treebank: Sequence[Sentence] | None = None
    coref: Sequence[CorefExample] | None = None
    methods: Sequence[str] = ()
    prompts: Sequence[TokenizedPrompt] = ()
    dtype: str = "auto"  # as the user gave it
    passages: bool = True  # whether to quote the text where each head matters most


def take_census(
    tokenizing: Tokenizing, examples: Sequence[Example], seed: int, options: CensusOptions
) -> Measurements:
    hooked = tokenizing.hooked
    require_heads(hooked)
    for method in options.methods:
        require_rankable(hooked, method)
    ranker = Ranker(hooked, examples, seed)
    unreadable = _why_unreadable(hooked)

    with fast_products(hooked, options.dtype):
        text = measure_text(
            tokenizing, examples, ranker, weights_readable=not unreadable, passages=options.passages
        )
        measured = Measurements(importance=text.importance, examples=text.passages)
        statistics = measured.statistics
        statistics |= {name: mean.by_head for name, mean in text.pattern_means.items()}
        if ranker.task.unscorable:
            measured.notes.append(f"Importance and idleness were not measured: {ranker.task.unscorable}.")
        else:
            statistics["output_size"] = text.output_size
        context = RoleContext(
            tokenizing, seed, examples, options.treebank, options.coref, text.pattern_means, measured
        )
        _measure_roles(context)
        if unreadable:
            measured.notes.append(f"Circuits were not measured: {unreadable}.")
        else:
            _measure_circuits(context, text.likeness)

    if options.prompts:
        effects = trace_effects(hooked, options.prompts)
        statistics |= {"direct_effect": effects.direct, "patch_effect": effects.patched}
        measured.notes += effects.notes
    for method in options.methods:
        if method != DEFAULT_METHOD and statistic_name(method) not in statistics:
            statistics[statistic_name(method)] = ranker.scores(method)
    measured.statistics = {name: statistics[name] for name in all_statistics() if statistics.get(name)}
    return measured


def probe_roles(tokenizing: Tokenizing, seed: int) -> Findings:
    """Only the roles that are measured on built-in probes, and so need no text."""
    context = RoleContext(tokenizing, seed)
    _measure_roles(context)
    return context.measured.findings


def text_roles(tokenizing: Tokenizing, examples: Sequence[Example], seed: int) -> Measurements:
    """Every role but `idle`, which needs a backward pass."""
    hooked = tokenizing.hooked
    reduce = partial(pattern_statistics, separators=separator_ids(tokenizing))
    means = mean_scores(hooked, hooked.batches(sorted(examples, key=len)), "Patterns", reduce)
    context = RoleContext(tokenizing, seed, examples, pattern_means=means)
    _measure_roles(context)
    return context.measured


def _measure_roles(context: RoleContext) -> None:
    done = set()
    for role in ROLES.values():
        if "text" not in role.media or role.measure in done or (role.needs_text and not context.examples):
            continue
        done.add(role.measure)
        try:
            context.measured.findings |= resolve_name(f"manyheads.analysis.roles.{role.measure}")(context)
        except UnmeasurableError as reason:
            subject = role.subject or f"{role.title} heads were"
            context.measured.notes.append(f"{subject} not measured: {reason}.")


def _why_unreadable(hooked: HookedModel) -> str | None:
    try:
        require_circuits(hooked)
    except ManyheadsError as reason:
        return str(reason)
    return None


def _measure_circuits(context: RoleContext, alike: dict[str, Likeness]) -> None:
    measured = context.measured
    wiring = read_wiring(context.tokenizing, measured.findings, alike, context.seed, CircuitOptions())
    measured.statistics["ov_norm"] = {head: circuit.ov_norm for head, circuit in wiring.heads.items()}
    measured.statistics["ov_copying"] = {
        head: circuit.ov_copying for head, circuit in wiring.heads.items() if circuit.ov_copying is not None
    }
    measured.wiring = replace(wiring, writes_little=writes_little(measured.statistics, measured.importance))
