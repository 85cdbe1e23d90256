"""The shapes that a runtime lets each layer have, and the cheapest way to pick one for every layer."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TypeVar

from manyheads.plan import LayerPlan
from manyheads.runtimes.shapes import ShapeRules

Option = TypeVar("Option")


def groups_of(kv_of_head: Sequence[int]) -> list[list[int]]:
    """The indices of the heads that read each KV head."""
    indices = sorted(range(len(kv_of_head)), key=kv_of_head.__getitem__)
    return [list(members) for _, members in groupby(indices, kv_of_head.__getitem__)]


def equal_shapes(layer: LayerPlan, rules: ShapeRules | None) -> list[tuple[int, int]]:
    """Each count of KV heads and size of group that the layer can be pruned to, with the most KV heads last."""
    sizes = sorted(map(len, groups_of(layer.kv_of_head)), reverse=True)
    shapes = [(kv_heads, group) for kv_heads, size in enumerate(sizes, 1) for group in range(1, size + 1)]
    if rules is None:
        return shapes
    return [
        (kv_heads, group)
        for kv_heads, group in [(0, 0), *shapes]
        if rules.allows(layer.index, kv_heads * group, kv_heads)
    ]


def uniform_shapes(layers: Sequence[LayerPlan], rules: ShapeRules | None) -> dict[int, tuple[int, int]]:
    """For each count of heads that every layer can be pruned to: the KV heads and a group's size."""
    common = set.intersection(*(set(equal_shapes(layer, rules)) for layer in layers))
    # Later entries win, so each count keeps as many KV heads as it can.
    return {kv_heads * group: (kv_heads, group) for kv_heads, group in sorted(common)}


def cheapest_picks(layers: Sequence[Mapping[int, tuple[float, Option]]]) -> dict[int, list[Option]]:
    """For each total that the layers' counts can add up to, the option in each layer that makes it cheapest.

    A layer maps each of its counts to a cost and an option. This is a knapsack, solved exactly.
    """
    best: dict[int, tuple[float, list[Option]]] = {0: (0.0, [])}
    for options in layers:
        extended: dict[int, tuple[float, list[Option]]] = {}
        for total, (spent, picks) in best.items():
            for count, (cost, option) in options.items():
                if total + count not in extended or spent + cost < extended[total + count][0]:
                    extended[total + count] = spent + cost, [*picks, option]
        best = extended
    return {total: picks for total, (_, picks) in best.items()}
