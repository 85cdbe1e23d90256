"""Join the circuit page's template, styles, scripts and data into one HTML file that asks for nothing else."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from manyheads.analysis.tracing.shown import ShownText
from manyheads.report.web.render import render_page

FORMAT_VERSION = 1

_SHOWN_KEYS = ("model", "metric", "logit_difference", "corrupt_logit_difference", "edges", "circuit", "notes")
_EFFECT_KEYS = ("direct_effect", "direct_error", "patch_effect", "patch_error")


def circuit_page(traced: Mapping[str, Any], shown: Sequence[ShownText]) -> str:
    """`traced` is the trace as its JSON has it."""
    data = {key: traced[key] for key in _SHOWN_KEYS}
    data["effects"] = {
        node["id"]: {key: node[key] for key in _EFFECT_KEYS} for node in traced["heads"] + traced["mlps"]
    }
    data["texts"] = [
        {
            "tokens": text.tokens,
            "corrupted": text.corrupted,
            "patterns": {head: b64encode(pattern).decode() for head, pattern in text.patterns.items()},
        }
        for text in shown
    ]
    data["format_version"] = FORMAT_VERSION
    return render_page("manyheads.report.circuit_page", "circuit.html", traced["model"], data)
