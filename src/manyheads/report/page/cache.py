"""What the page's cache panel needs from the calculator."""

from collections.abc import Mapping
from typing import Any

from manyheads.calculator.configs.describe import describe_attention
from manyheads.calculator.costs import Costs, Workload, count_alike
from manyheads.calculator.designs import Design, compare_designs
from manyheads.calculator.summary import find_notes
from manyheads.errors import ManyheadsError

_DTYPES = ("fp32", "bf16", "fp8", "int4")
_CONTEXT = 4096
ENCODER_ONLY = "This model reads its whole input at once, and keeps no KV cache."


def cache_data(config: Mapping[str, Any]) -> dict[str, Any]:
    """Each design's bytes for one token, which the page only has to multiply, or why there are none."""
    try:
        shape = describe_attention(config)
    except ManyheadsError as error:
        return {"absent": f"The cache could not be worked out: {error}."}
    costs = Costs(count_alike(shape.layers), Workload(shape.max_context or _CONTEXT), shape.state_bytes)
    if not costs.bytes_per_token:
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
        "parameters": design.costs.parameters,
        "weight_bytes": {dtype: load.bytes_of(design.costs.parameters) for dtype, load in loads.items()},
        "layers": [{"heads": layer.heads, "kv_heads": layer.kv_heads} for layer in cached],
        "parts": [
            {
                "most_tokens": most_tokens,
                "cross": layer.cross,
                "bytes": {dtype: count * load.bytes_of(values) for dtype, load in loads.items()},
            }
            for layer, count in cached.items()
            for values, most_tokens in layer.cache_parts()
        ],
    }
