"""A survey as the plain data from which the page draws itself."""

from typing import Any

from manyheads.analysis.roles.catalogue import RESTING, ROLES, STATISTICS
from manyheads.analysis.survey import Survey
from manyheads.api.page_cache import cache_data
from manyheads.api.page_findings import findings, opening_head, opening_text
from manyheads.api.page_wiring import wiring_data
from manyheads.report.page import framed, render_page
from manyheads.shapes.ids import HeadId


def page_html(survey: Survey) -> str:
    maps = {
        f"{number}-{name}": values
        for number, (_, layers) in enumerate(survey.texts)
        for name, values in layers.items()
    }
    return render_page(_page_data(survey), maps)


def notebook_html(survey: Survey) -> str:
    return framed(page_html(survey))


def _page_data(survey: Survey) -> dict[str, Any]:
    measured, first = survey.measured, opening_head(survey)
    return {
        "model": survey.model,
        "kind": str(survey.kind),
        "tokens": survey.tokens,
        "built_in_text": survey.built_in_text,
        "notes": measured.notes,
        "findings": findings(survey),
        "opening": {"head": first, "text": opening_text(survey, first)},
        "roles": {
            name: {"title": role.title, "meaning": role.meaning, "resting": name in RESTING}
            for name, role in ROLES.items()
            if measured.findings.get(name)
        },
        "statistics": {
            name: {"title": statistic.title, "meaning": statistic.meaning}
            for name, statistic in STATISTICS.items()
            if measured.statistics.get(name)
        },
        "layers": [
            {
                "name": layer.name,
                "stack": layer.stack,
                "causal": layer.causal,
                "heads": [
                    _head_data(survey, head, kv)
                    for head, kv in zip(layer.heads, layer.kv_of_head, strict=True)
                ],
            }
            for layer in survey.layers
        ],
        "texts": [
            {"text": showing.text, "tokens": showing.tokens, "decoder_tokens": showing.decoder_tokens}
            for showing, _ in survey.texts
        ],
        "wiring": measured.wiring and wiring_data(measured.wiring),
        "syntax": measured.syntax,
        "coreference": measured.coreference,
        "cache": cache_data(survey.config),
    }


def _head_data(survey: Survey, head: HeadId, kv: int) -> dict[str, Any]:
    measured = survey.measured
    return {
        "id": head,
        "number": head.head,
        "kv": kv,
        "roles": measured.roles_of(head),
        "importance": measured.importance.get(head),
        "evidence": {role: found[head] for role, found in measured.findings.items() if head in found},
        "statistics": {name: values[head] for name, values in measured.statistics.items() if head in values},
    }
