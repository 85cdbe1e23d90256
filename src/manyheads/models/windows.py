"""Read and set the window of each of a layer's KV heads.

A head with the window `w` sees the first `SINK_TOKENS` tokens and the last `w`, itself included. None is the whole
context.
"""

from collections.abc import Sequence

from manyheads.modeling.modeling_manyheads import SINK_TOKENS
from manyheads.models.layers import Layer
from manyheads.models.weights.views import read_weights, reshape_layer, write_weights

__all__ = ["SINK_TOKENS", "is_windowed", "layer_windows", "set_windows"]

Windows = tuple[int | None, ...]


def layer_windows(layer: Layer) -> Windows:
    """One for each KV head."""
    # Neither a stock module nor one from the first release's bundled file has the attribute.
    return vars(layer.attention).get("windows") or (None,) * layer.kv_heads


def is_windowed(layers: Sequence[Layer]) -> bool:
    return any(any(layer_windows(layer)) for layer in layers)


def set_windows(layer: Layer, windows: Sequence[int | None]) -> None:
    """The layer takes on the bundled file's attention, and keeps its weights."""
    assert len(windows) == layer.kv_heads, "give one window for each KV head"
    if tuple(windows) == layer_windows(layer):
        return
    if not layer.reshaped:
        weights = read_weights(layer)
        reshape_layer(layer, weights)
        write_weights(layer, weights)
    vars(layer.attention)["windows"] = tuple(windows) if any(windows) else ()
