"""What the circuit page shows, as the data for its template."""

from collections.abc import Mapping, Sequence
from typing import Any

from manyheads.analysis.tracing.shown import ShownText
from manyheads.report.circuit_layout import NARROW, NODE_HEIGHT, NODE_WIDTH, WIDE, lay_out
from manyheads.report.summaries.trace import measured_kinds, verdict
from manyheads.report.web.render import render_page

FORMAT_VERSION = 2

_SHOWN_KEYS = (
    "metric",
    "start_token",
    "logit_difference",
    "corrupt_logit_difference",
    "edges",
    "circuit",
    "notes",
)
_MOST_DRAWN = 2000  # edges


def circuit_page(
    traced: Mapping[str, Any], parts: Mapping[int, Sequence[int]], shown: Sequence[ShownText]
) -> str:
    """`traced` is the trace as its JSON has it. `parts` has the edges of each smaller circuit that was run."""
    circuit = traced["circuit"]
    points = {point["edges"]: point for point in circuit["curve"]}

    def drawing(size: int) -> dict[str, Any]:
        edges = [traced["edges"][index] for index in parts[size]]
        return points[size] | {
            "verdict": verdict(points[size]["faithfulness"], points[size]["error"]),
            "indices": parts[size],
            "layouts": [lay_out(edges, width) for width in (NARROW, WIDE)],
        }

    data = {key: traced[key] for key in _SHOWN_KEYS} | {
        "format_version": FORMAT_VERSION,
        "verdict": verdict(circuit["faithfulness"], circuit["faithfulness_error"]),
        "drawings": [
            drawing(size) for size in [size for size in sorted(parts) if 0 < size <= _MOST_DRAWN] or [0]
        ],
        "node_size": [NODE_WIDTH, NODE_HEIGHT],
        "effects": {
            node["id"]: _effects(node, measured_kinds(traced)) for node in traced["heads"] + traced["mlps"]
        },
        "texts": [{"tokens": text.tokens, "corrupted": text.corrupted} for text in shown],
    }
    patterns = {f"patterns-{index}": text.patterns for index, text in enumerate(shown)}
    return render_page("manyheads.report.circuit_page", "circuit.html", traced["model"], data, patterns)


def _effects(node: Mapping[str, Any], kinds: Sequence[str]) -> dict[str, tuple[float, float | None]]:
    return {kind: (node[f"{kind}_effect"], node[f"{kind}_error"]) for kind in kinds}
