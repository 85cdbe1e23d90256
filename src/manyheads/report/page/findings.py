"""The few sentences that open the page, and the head that it opens on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from manyheads.analysis.inspection import Inspection
from manyheads.analysis.roles.registry import ROLES
from manyheads.heads import HeadId

_NAMED = 3


@dataclass(frozen=True)
class Finding:
    headline: str
    text: str  # the page links the head ids in it


def findings(inspection: Inspection) -> list[Finding]:
    highlights = [*_induction(inspection), *_syntax(inspection)]
    # Induction is the better-known story of a causal model, and syntax of an encoder.
    highlight = highlights[:1] if inspection.layers[0].causal else highlights[-1:]
    last = _keeps(inspection) if inspection.plan.is_windowed else _resting(inspection)
    return [*_specialists(inspection), *highlight, *_importance(inspection), *_far_past(inspection), *last]


def opening_head(inspection: Inspection) -> HeadId:
    """The clearest induction or alignment head, else that of another speciality, else the most important head."""
    for role in ("induction", "alignment", *ROLES):
        holders = inspection.measured.heads_with(role)
        if holders and ROLES[role].speciality:
            return holders[0]
    return max(inspection.heads, key=lambda head: inspection.measured.importance.get(head, 0.0))


def opening_text(inspection: Inspection, head: HeadId) -> int:
    """The text on which this head does most, which is where it rests least on its sinks."""
    layer = next(layer for layer in inspection.layers if head in layer.heads)
    resting = [
        maps[layer.name][layer.heads.index(head)][:, list(shown.sinks_of(layer.stack))].sum(-1).mean()
        for shown, maps in inspection.texts
    ]
    return min(range(len(resting)), key=resting.__getitem__, default=0)


def _specialists(inspection: Inspection) -> Iterator[Finding]:
    by_role = {role: inspection.measured.heads_with(role) for role in ROLES if ROLES[role].speciality}
    jobs = {role: holders for role, holders in by_role.items() if holders}
    if not jobs:
        yield Finding(
            "No head is specialised", "None passed the test for any of the roles that were measured."
        )
        return
    count = len({head for holders in jobs.values() for head in holders})
    commonest = sorted(jobs, key=lambda role: -len(jobs[role]))[:_NAMED]
    listed = _listing([_counted(len(jobs[role]), f"{ROLES[role].adjective} head") for role in commonest])
    text = f"Among them are {listed}." if len(jobs) > _NAMED else f"The model has {listed}."
    if len(jobs) == 1 and count > 1:
        text += f" The clearest is {jobs[commonest[0]][0]}."
    yield Finding(
        f"{count:,} of {len(inspection.heads):,} heads {'is' if count == 1 else 'are'} specialised", text
    )


def _induction(inspection: Inspection) -> Iterator[Finding]:
    holders = inspection.measured.heads_with("induction")
    if not holders:
        return
    best = holders[0]
    wiring = inspection.measured.wiring
    score = inspection.measured.findings["induction"][best].score
    text = f"In repeated text, {best} gives {score:.0%} of its attention to what came next the last time."
    circuits = wiring.induction_circuits if wiring else []
    circuit = next((found for found in circuits if found.confirmed and found.downstream == best), None)
    if circuit:
        fall = 1 - circuit.ablated / circuit.induction
        text = f"The clearest is {best}. It depends on {circuit.upstream}, without which its score falls by {fall:.0%}."
    yield Finding(_counted(len(holders), "induction head"), text)


def _syntax(inspection: Inspection) -> Iterator[Finding]:
    holders = inspection.measured.heads_with("syntactic")
    scores = {name: score for name, score in inspection.measured.syntax.items() if score.head in holders}
    if scores:
        # By arcs gained, so that a rare relation does not win by luck.
        name, best = max(
            scores.items(), key=lambda item: item[1].count * (item[1].accuracy - item[1].baseline)
        )
        yield Finding(
            _counted(len(holders), "syntactic head"),
            f"{best.head} finds {best.accuracy:.0%} of `{name}` arcs, where a fixed offset finds {best.baseline:.0%}.",
        )


def _importance(inspection: Inspection) -> Iterator[Finding]:
    importance = inspection.measured.importance
    total = sum(importance.values())
    if not importance:
        yield Finding("Importance was not measured", "The notes at the foot of the page say why.")
    if not total > 0:
        return
    ranked = sorted(importance, key=lambda head: -importance[head])
    text = f"{_first(ranked)} {'matter' if ranked[1:] else 'matters'} most."
    if half := len(ranked) // 2:
        lesser = sum(importance[head] for head in ranked[-half:]) / total
        text += f" The less important half of the heads holds {lesser:.0%}."
    yield Finding(f"{_holding_half(importance.values())} the importance", text)


def _far_past(inspection: Inspection) -> Iterator[Finding]:
    worth = inspection.measured.statistics.get("far_past", {})
    if sum(worth.values()) > 0:
        ranked = sorted(worth, key=lambda head: -worth[head])
        # The largest prices can be many times too high, so their order is given and not their shares.
        text = f"A short cache would cost most in {_first(ranked)}."
        yield Finding(f"{ranked[0]} needs its far past most", text)


def _holding_half(scores: Collection[float]) -> str:
    """Such as "4 heads hold half", or "1 head holds 60% of"."""
    total = sum(scores)
    running = accumulate(score / total for score in sorted(scores, reverse=True))
    count, held = next((count, held) for count, held in enumerate(running, start=1) if held >= 0.5)
    share = "half" if held < 0.55 else f"{held:.0%} of"
    return f"{_counted(count, 'head')} {'holds' if count == 1 else 'hold'} {share}"


def _first(heads: Sequence[HeadId]) -> str:
    return _listing([str(head) for head in heads[:_NAMED]])


def _resting(inspection: Inspection) -> Iterator[Finding]:
    sinks = inspection.measured.heads_with("sink")
    idle = inspection.measured.heads_with("idle")
    kinds = [
        (sinks, "sink head", "A sink head parks much of its attention on the first token or on separators."),
        (idle, "idle head", "An idle head's output hardly varies or matters."),
    ]
    found = [(_counted(len(heads), name), meaning) for heads, name, meaning in kinds if heads]
    if found:
        counts, meanings = zip(*found, strict=True)
        yield Finding(_listing(counts), " ".join(meanings))


def _keeps(inspection: Inspection) -> Iterator[Finding]:
    keeps = [keep for layer in inspection.plan.layers for keep in layer.keeps]
    whole = sum(keep.window is None for keep in keeps)
    rounded = sum(keep.bits is not None for keep in keeps)
    counts = {"rounded to few bits": rounded, "dropped": len(keeps) - whole - rounded}
    fates = _listing([f"{fate} in {count}" for fate, count in counts.items() if count])
    yield Finding(
        f"{len(keeps) - whole:,} of {len(keeps):,} KV heads {'has' if len(keeps) - whole == 1 else 'have'} a window",
        f"Their far past is {fates}.",
    )


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _listing(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
