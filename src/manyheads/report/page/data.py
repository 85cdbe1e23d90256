"""An inspection as the plain data from which the page draws itself."""

import re
from dataclasses import replace
from typing import Any

from manyheads.analysis.circuits.wiring import HeadCircuit, Partner, Wiring, WritesLittle
from manyheads.analysis.inspection import Evidence, Inspection
from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.statistics import all_statistics
from manyheads.heads import HeadId
from manyheads.plan import FIRST_TOKENS, Keep, LayerPlan
from manyheads.report.page.cache import ENCODER_ONLY, USUAL_CONTEXT, cache_data
from manyheads.report.page.findings import findings, opening_head, opening_text
from manyheads.report.web.render import framed, render_page
from manyheads.runtimes.transformers.record_names import public_name

FORMAT_VERSION = 1


def page_html(inspection: Inspection) -> str:
    maps = {
        f"{number}-{name}": values
        for number, (_, layers) in enumerate(inspection.texts)
        for name, values in layers.items()
    }
    name = public_name(inspection.model)
    data = _page_data(inspection)
    # Only as a whole word, since a model's folder may be named ".".
    path = re.compile(rf"(?<!\S){re.escape(inspection.model)}(?!\w)")
    data["notes"] = [path.sub(lambda _: name, note) for note in inspection.measured.notes]
    return render_page("manyheads.report.page", "page.html", name, data, maps)


def notebook_html(inspection: Inspection) -> str:
    return framed(page_html(inspection))


def _page_data(inspection: Inspection) -> dict[str, Any]:
    measured = inspection.measured
    first = opening_head(inspection)
    cache: dict[str, Any] = (
        {"absent": ENCODER_ONLY} if inspection.medium == "images" else cache_data(inspection.config)
    )
    plan, context = inspection.plan, cache.get("context", USUAL_CONTEXT)
    keeps = {"first_tokens": FIRST_TOKENS, "context": context, "has_bits": plan.has_bits}
    return {
        "format_version": FORMAT_VERSION,
        "kind": str(inspection.kind),
        "medium": str(inspection.medium),
        "tokens": inspection.tokens,
        "built_in_text": inspection.built_in_text,
        "data_left_out": inspection.data_left_out,
        "findings": findings(inspection),
        "opening": {"head": first, "text": opening_text(inspection, first)},
        "roles": {
            name: {
                "title": role.title,
                "meaning": role.meaning,
                "resting": not role.speciality,
                "low": role.low,
            }
            for name, role in ROLES.items()
            if measured.findings.get(name)
        },
        "statistics": {
            name: {
                "title": statistic.title,
                "meaning": statistic.meaning,
                "unit": statistic.unit,
                "logarithmic": statistic.logarithmic,
            }
            for name, statistic in all_statistics().items()
            if statistic.in_page and measured.statistics.get(name)
        },
        "layers": [
            {
                "name": layer.name,
                "stack": layer.stack,
                "causal": layer.causal,
                "sliding_window": layer.plan.sliding_window,
                "heads": [
                    _head_data(
                        inspection,
                        head,
                        kv,
                        _keep_data(layer.plan, kv, context) if plan.is_windowed else None,
                    )
                    for head, kv in zip(layer.heads, layer.plan.kv_of_head, strict=True)
                ],
            }
            for layer in inspection.layers
        ],
        "texts": [
            {
                "text": shown.text,
                "tokens": shown.tokens,
                "decoder_tokens": shown.decoder_tokens,
                "predicted_tokens": shown.predicted_tokens,
                "sinks": shown.sinks,
                "decoder_sinks": shown.decoder_sinks,
                "media": shown.media,
            }
            for shown, _ in inspection.texts
        ],
        "wiring": measured.wiring and wiring_data(measured.wiring),
        "syntax": measured.syntax,
        "coreference": measured.coreference,
        "keeps": keeps if plan.is_windowed else None,
        "cache": cache,
    }


def _keep_data(layer: LayerPlan, kv: int, context: int) -> dict[str, Any]:
    held = layer.head_bytes(layer.keeps[kv], context)
    return vars(layer.keeps[kv]) | {"bytes": held, "share": held / layer.head_bytes(Keep(), context)}


def _head_data(inspection: Inspection, head: HeadId, kv: int, keep: dict[str, Any] | None) -> dict[str, Any]:
    measured = inspection.measured
    return {
        "id": head,
        "number": head.head,
        "kv": kv,
        "keep": keep,
        "roles": measured.roles_of(head),
        "importance": measured.importance.get(head),
        "evidence": {
            role: _evidence_data(role, found) for role, found in measured.evidence_for(head).items()
        },
        "examples": measured.examples.get(head, []),
        "statistics": {name: values[head] for name, values in measured.statistics.items() if head in values},
    }


def _evidence_data(role: str, evidence: Evidence) -> Evidence:
    """A score that passes its threshold and earns no label always comes with a reason."""
    passes = evidence.score <= evidence.threshold if ROLES[role].low else evidence.score >= evidence.threshold
    if passes and not evidence.earned:
        return replace(evidence, withheld=evidence.withheld or evidence.detail or "It fails another test.")
    return evidence


# The share of the heads that write least which must also matter least. Chance is a quarter.
_VERDICTS = ((0.9, "holds"), (0.7, "mostly holds"), (0.45, "partly holds"), (0.0, "does not hold"))


def wiring_data(wiring: Wiring) -> dict[str, Any]:
    return {
        "chance": wiring.chance,
        "notes": wiring.notes,
        "heads": {str(head): _circuit_data(circuit) for head, circuit in wiring.heads.items()},
        "induction_circuits": wiring.induction_circuits,
        "likeness": wiring.likeness,
        "writes_little": {
            name: {**vars(found), "verdict": _verdict(found)} for name, found in wiring.writes_little.items()
        },
    }


def _circuit_data(circuit: HeadCircuit) -> dict[str, Any]:
    def pairs(ports: dict[str, list[Partner]]) -> dict[str, Any]:
        return {port: [(other.head, other.score) for other in others] for port, others in ports.items()}

    return {**vars(circuit), "composes_with": pairs(circuit.composes_with), "feeds": pairs(circuit.feeds)}


def _verdict(found: WritesLittle) -> str:
    return next(words for least, words in _VERDICTS if found.unimportant >= least * found.quiet)
