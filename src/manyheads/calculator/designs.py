"""The same layers with one wide head, or with any other number of KV heads."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import gcd

from manyheads.calculator.costs import Costs
from manyheads.calculator.layers import AttentionLayer
from manyheads.calculator.widths import divisors


@dataclass(frozen=True)
class Design:
    name: str
    costs: Costs
    current: bool


def with_kv_heads(layer: AttentionLayer, kv_heads: int | None) -> AttentionLayer:
    """Ordinary attention with the same query heads. None gives each its own KV head."""
    return replace(layer, kv_heads=min(layer.heads, kv_heads or layer.heads), latent=None, plan=None)


def compare_designs(actual: Costs) -> list[Design]:
    """One wide head, MHA, each GQA that all layers allow, and MQA, after the model if it is none of them."""
    head_counts = {layer.heads for layer in actual.layers} - {0}
    if not head_counts:
        return []
    most = max(head_counts)
    changes: dict[str, Callable[[AttentionLayer], AttentionLayer]] = {"one wide head": _one_wide_head}
    if most > 1:
        changes["MHA"] = partial(with_kv_heads, kv_heads=None)
        for kv_heads in reversed(divisors(gcd(*head_counts))):
            if kv_heads < most:
                changes[f"GQA-{kv_heads}" if kv_heads > 1 else "MQA"] = partial(
                    with_kv_heads, kv_heads=kv_heads
                )

    designs = []
    for name, change in changes.items():
        layers: Counter[AttentionLayer] = Counter()
        for layer, count in actual.layers.items():
            layers[change(layer)] += count
        designs.append(Design(name, replace(actual, layers=layers), current=layers == actual.layers))
    if not any(design.current for design in designs):
        name = "latent" if any(layer.latent for layer in actual.layers) else "mixed"
        if any(layer.plan for layer in actual.layers):
            name = "windowed"
        designs.insert(0, Design(name, actual, current=True))
    return designs


def _one_wide_head(layer: AttentionLayer) -> AttentionLayer:
    if not layer.heads:
        return layer
    return replace(
        layer,
        heads=1,
        kv_heads=1,
        d_head=layer.heads * layer.d_head,
        d_value=layer.heads * layer.d_value,
        gate_width=layer.heads * layer.gate_width,
        latent=None,
        plan=None,
    )
