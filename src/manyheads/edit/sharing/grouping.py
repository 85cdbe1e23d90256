"""Which KV heads belong together, given only what each group would cost."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from itertools import combinations, product
from typing import TypeVar

import networkx

from manyheads.calculator.widths import divisors
from manyheads.edit.shapes import cheapest_picks

Group = tuple[int, ...]
Cost = Callable[[Group], float]
Key = TypeVar("Key", bound=Hashable)


def neighbours(count: int, groups: int) -> list[Group]:
    size = count // groups
    return [tuple(range(start, start + size)) for start in range(0, count, size)]


def equal_groups(count: int, groups: int, cost: Cost) -> list[Group]:
    """Pairs are an exact minimum-weight matching. Larger groups start from one, and improve by swaps."""
    price = _priced(cost)
    found: list[Group] = [(member,) for member in range(count)]
    if groups in (1, count):
        return neighbours(count, groups)
    while len(found) % (2 * groups) == 0:
        graph = networkx.Graph()
        graph.add_weighted_edges_from((a, b, price(a + b)) for a, b in combinations(found, 2))
        found = sorted(a + b for a, b in networkx.min_weight_matching(graph))
    if count == 2 * groups:
        return sorted(tuple(sorted(group)) for group in found)
    members = [member for group in found for member in group]
    found = [tuple(members[index] for index in group) for group in neighbours(count, groups)]
    improved = True
    while improved:
        improved = False
        for (a, b), i, j in product(
            combinations(range(groups), 2), range(count // groups), range(count // groups)
        ):
            first, second = list(found[a]), list(found[b])
            first[i], second[j] = second[j], first[i]
            if (
                price(tuple(first)) + price(tuple(second))
                < (price(found[a]) + price(found[b])) * (1 - 1e-9) - 1e-15
            ):
                found[a], found[b], improved = tuple(first), tuple(second), True
    return sorted(tuple(sorted(group)) for group in found)


def cheapest_groups(
    counts: Mapping[Key, int], total: int, costs: Mapping[Key, Cost]
) -> dict[Key, list[Group]]:
    """Join the two groups, in any layer, that cost least to join, until `total` remain in all."""
    prices = {key: _priced(cost) for key, cost in costs.items()}
    found: dict[Key, list[Group]] = {
        key: [(member,) for member in range(count)] for key, count in counts.items()
    }

    def added_cost(candidate: tuple[Key, Group, Group]) -> float:
        key, a, b = candidate
        return prices[key](a + b) - prices[key](a) - prices[key](b)

    for _ in range(sum(counts.values()) - total):
        key, a, b = min(
            ((key, a, b) for key in found for a, b in combinations(found[key], 2)), key=added_cost
        )
        found[key] = sorted([*(group for group in found[key] if group not in (a, b)), tuple(sorted(a + b))])
    return found


def cheapest_equal_groups(
    counts: Mapping[Key, int], total: int, costs: Mapping[Key, Cost]
) -> dict[Key, list[Group]]:
    """As `cheapest_groups`, but with equal groups within each layer, so that fewer than `total` may remain."""
    layers = []
    for key, count in counts.items():
        price = _priced(costs[key])
        options = {kept: equal_groups(count, kept, price) for kept in divisors(count)}
        layers.append({kept: (sum(map(price, groups)), groups) for kept, groups in options.items()})
    picks = cheapest_picks(layers)
    return dict(zip(counts, picks[max(kept for kept in picks if kept <= total)], strict=True))


def _priced(cost: Cost) -> Cost:
    remembered = cache(cost)
    return lambda group: remembered(tuple(sorted(group))) if len(group) > 1 else 0.0
