"""What the page's cache panel needs from the calculator."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from manyheads.calculator.configs.describe import describe_attention
from manyheads.calculator.costs import Costs, Workload, count_alike
from manyheads.calculator.designs import Design, compare_designs
from manyheads.calculator.layers import LONGEST_CONTEXT, AttentionLayer
from manyheads.calculator.summary import find_notes
from manyheads.errors import ManyheadsError

_DTYPES = ("fp32", "bf16", "fp8", "int4")
USUAL_CONTEXT = 4096  # for a model that names no limit
ENCODER_ONLY = "This model reads its whole input at once, and keeps no KV cache."


def cache_data(config: Mapping[str, Any]) -> dict[str, Any]:
    """Each design's bytes for one token, which the page only has to multiply, or why there are none."""
    try:
        shape = describe_attention(config)
    except ManyheadsError as error:
        return {"absent": f"The cache could not be worked out: {error}."}
    costs = Costs(count_alike(shape.layers), Workload(shape.max_context or USUAL_CONTEXT), shape.state_bytes)
    if not costs.whole_token_bytes:
        return {"absent": ENCODER_ONLY}
    most = max(layer.heads for layer in shape.layers)
    return {
        "context": costs.workload.context,
        "max_context": shape.max_context,
        "source_context": shape.source_context,
        "dtypes": _DTYPES,
        "dtype": costs.workload.dtype,
        "notes": find_notes(shape),
        "state_bytes": shape.state_bytes,
        "designs": [
            _design_data(design)
            for design in compare_designs(costs)
            # One wide head is a choice of query heads, and caches just what MHA does.
            if max(layer.heads for layer in design.costs.layers) == most
        ],
    }


def _design_data(design: Design) -> dict[str, Any]:
    loads = {dtype: Workload(1, dtype=dtype) for dtype in _DTYPES}
    cached = {layer: count for layer, count in design.costs.layers.items() if layer.cached_values}
    return {
        "name": design.name,
        "current": design.current,
        "weight_bytes": {dtype: load.bytes_of(design.costs.parameters) for dtype, load in loads.items()},
        "layers": [{"heads": layer.heads, "kv_heads": layer.kv_heads} for layer in cached],
        # What a token would take if no head had a window.
        "whole_token_bytes": {
            dtype: replace(design.costs, workload=load).whole_token_bytes for dtype, load in loads.items()
        },
        "parts": [part for layer, count in cached.items() for part in _parts(layer, count, loads)],
    }


def _parts(layer: AttentionLayer, count: int, loads: dict[str, Workload]) -> Iterator[dict[str, Any]]:
    """The cache grows more slowly as each window fills. A part is the bytes a token that stop at one length."""

    def growth(context: int | None, load: Workload) -> int:
        at = context or LONGEST_CONTEXT
        return count * (
            layer.cache_bytes(at, load.number_bytes) - layer.cache_bytes(at - 1, load.number_bytes)
        )

    exact = (
        (keep.exact_tokens(LONGEST_CONTEXT, layer.window) for keep in layer.plan.keeps) if layer.plan else ()
    )
    for most in {layer.window, *(tokens for tokens in exact if tokens < LONGEST_CONTEXT)}:
        sizes = {
            dtype: growth(most, load) - (growth(most + 1, load) if most else 0)
            for dtype, load in loads.items()
        }
        yield {"most_tokens": most, "cross": layer.cross, "bytes": sizes}
