"""Make a live layer's KV heads keep what a plan says."""

from collections.abc import Sequence

from manyheads.modeling.rounding import Rounding, RoundingTables
from manyheads.models.layers import Layer
from manyheads.models.weights.views import read_weights, reshape_layer, write_weights
from manyheads.plan import Keep


def set_keeps(layer: Layer, keeps: Sequence[Keep], rounding: Rounding | None = None) -> None:
    """The layer takes on the bundled attention, and keeps its weights. Bits need the tables of all its KV heads."""
    assert len(keeps) == layer.kv_heads, "say what each KV head keeps"
    is_windowed = any(keep.window for keep in keeps)
    if not is_windowed and not layer.plan.is_windowed:
        return
    if not layer.reshaped:
        weights = read_weights(layer)
        reshape_layer(layer, weights)
        write_weights(layer, weights)
    vars(layer.attention)["keeps"] = tuple(keeps) if is_windowed else ()
    if any(keep.bits for keep in keeps):
        assert rounding is not None, "bits need tables"
        layer.attention.rounding = RoundingTables.holding(rounding).to(layer.device)
    elif hasattr(layer.attention, "rounding"):
        del layer.attention.rounding


def rounding_of(layer: Layer) -> Rounding | None:
    """The tables of all its KV heads, if any of them keeps bits."""
    tables = getattr(layer.attention, "rounding", None)
    return None if tables is None else Rounding(**vars(tables.read()))
