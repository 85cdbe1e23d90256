"""Which heads to remove."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from manyheads.edit.statistics import OutputMoments
from manyheads.edit.surgeon import Surgeon
from manyheads.models.layers import Layer
from manyheads.models.weights import bias_of
from manyheads.shapes.ids import HeadId


def surgeons_for(moments: Mapping[Layer, OutputMoments], *, repaired: bool) -> dict[Layer, Surgeon]:
    return {
        layer: Surgeon(
            each.outputs, each.gradients, layer.d_head, bias=bias_of(layer.out) is not None, repaired=repaired
        )
        for layer, each in moments.items()
    }


def removal_order(surgeons: Mapping[Layer, Surgeon]) -> list[HeadId]:
    """All heads, as they go when the cheapest of any layer is always taken next."""
    costs = {
        layer: {place: surgeon.cost([place]) for place in range(len(layer.numbers))}
        for layer, surgeon in surgeons.items()
    }
    order = []
    while any(costs.values()):
        candidates = ((layer, place) for layer, remaining in costs.items() for place in remaining)
        layer, place = min(candidates, key=lambda candidate: costs[candidate[0]][candidate[1]])
        order.append(layer.heads[place])
        surgeons[layer].remove([place])
        costs[layer] = {other: surgeons[layer].cost([other]) for other in costs[layer] if other != place}
    return order


def uniform_removal(
    surgeons: Mapping[Layer, Surgeon], kv_heads: int, group: int, *, in_step: bool
) -> list[HeadId]:
    """The heads to remove so that every layer keeps `kv_heads` groups of `group` heads.

    With `in_step`, the self-attention layers of a stack all lose the same heads.
    """
    teams: dict[str, list[Layer]] = {}
    for layer in surgeons:
        teams.setdefault(layer.stack if in_step and layer.stack != "cross" else layer.name, []).append(layer)
    return [
        head
        for team in teams.values()
        for places in [_thin([surgeons[layer] for layer in team], team[0].kv_of_head, kv_heads, group)]
        for layer in team
        for head in (layer.heads[place] for place in places)
    ]


def groups_of(kv_of_head: Sequence[int]) -> list[list[int]]:
    """The places of the heads that read each KV head."""
    places = sorted(range(len(kv_of_head)), key=kv_of_head.__getitem__)
    return [list(members) for _, members in groupby(places, kv_of_head.__getitem__)]


def _thin(team: Sequence[Surgeon], kv_of_head: Sequence[int], kv_heads: int, group: int) -> list[int]:
    removed: list[int] = []

    def remove_cheapest(candidates: list[list[int]]) -> list[int]:
        places = min(candidates, key=lambda places: sum(surgeon.cost(places) for surgeon in team))
        for surgeon in team:
            surgeon.remove(places)
        removed.extend(places)
        return places

    groups = groups_of(kv_of_head)
    while len(groups) > kv_heads:
        groups.remove(remove_cheapest([members for members in groups if len(members) < group] or groups))
    while spare := [[place] for members in groups if len(members) > group for place in members]:
        gone = remove_cheapest(spare)
        groups = [[place for place in members if place not in gone] for members in groups]
    return removed
