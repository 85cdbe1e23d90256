"""An inspection as the plain data from which the page draws itself."""

from dataclasses import replace
from typing import Any

from manyheads.analysis.circuits.wiring import HeadCircuit, Partner, Wiring, WritesLittle
from manyheads.analysis.inspection import Evidence, Inspection
from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.statistics import all_statistics
from manyheads.heads import HeadId
from manyheads.report.page.cache import ENCODER_ONLY, cache_data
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
    data["notes"] = [note.replace(inspection.model, name) for note in inspection.measured.notes]
    return render_page("manyheads.report.page", "page.html", name, data, maps)


def notebook_html(inspection: Inspection) -> str:
    return framed(page_html(inspection))


def _page_data(inspection: Inspection) -> dict[str, Any]:
    measured = inspection.measured
    first = opening_head(inspection)
    record = inspection.config.get("manyheads") or {}
    windowed = any(any(layer.get("windows", ())) for layer in record.get("layers", {}).values())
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
                "counts_tokens": statistic.counts_tokens,
            }
            for name, statistic in all_statistics().items()
            if measured.statistics.get(name)
        },
        "layers": [
            {
                "name": layer.name,
                "stack": layer.stack,
                "causal": layer.causal,
                "heads": [
                    _head_data(inspection, head, kv, _window_of(record, layer.name, kv))
                    for head, kv in zip(layer.heads, layer.kv_of_head, strict=True)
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
        "windows": {"first_tokens": record["sink_tokens"]} if windowed else None,
        "cache": {"absent": ENCODER_ONLY} if inspection.medium == "images" else cache_data(inspection.config),
    }


def _window_of(record: dict[str, Any], layer: str, kv: int) -> int | None:
    """None is the whole context."""
    windows = record.get("layers", {}).get(layer, {}).get("windows")
    return windows[kv] if windows else None


def _head_data(inspection: Inspection, head: HeadId, kv: int, window: int | None) -> dict[str, Any]:
    measured = inspection.measured
    return {
        "id": head,
        "number": head.head,
        "kv": kv,
        "window": window,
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
