"""Which heads to remove."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from manyheads.edit.fit.statistics import OutputMoments
from manyheads.edit.pruning.surgeon import Surgeon
from manyheads.heads import HeadId
from manyheads.models.layers import Layer
from manyheads.models.weights.views import bias_of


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
        layer: {index: surgeon.cost([index]) for index in range(len(layer.head_ids))}
        for layer, surgeon in surgeons.items()
    }
    order = []
    while any(costs.values()):
        candidates = ((layer, index) for layer, remaining in costs.items() for index in remaining)
        layer, index = min(candidates, key=lambda candidate: costs[candidate[0]][candidate[1]])
        order.append(layer.heads[index])
        surgeons[layer].remove([index])
        costs[layer] = {other: surgeons[layer].cost([other]) for other in costs[layer] if other != index}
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
        for indices in [_thin([surgeons[layer] for layer in team], team[0].kv_of_head, kv_heads, group)]
        for layer in team
        for head in (layer.heads[index] for index in indices)
    ]


def groups_of(kv_of_head: Sequence[int]) -> list[list[int]]:
    """The places of the heads that read each KV head."""
    indices = sorted(range(len(kv_of_head)), key=kv_of_head.__getitem__)
    return [list(members) for _, members in groupby(indices, kv_of_head.__getitem__)]


def _thin(team: Sequence[Surgeon], kv_of_head: Sequence[int], kv_heads: int, group: int) -> list[int]:
    removed: list[int] = []

    def remove_cheapest(candidates: list[list[int]]) -> list[int]:
        indices = min(candidates, key=lambda indices: sum(surgeon.cost(indices) for surgeon in team))
        for surgeon in team:
            surgeon.remove(indices)
        removed.extend(indices)
        return indices

    groups = groups_of(kv_of_head)
    while len(groups) > kv_heads:
        groups.remove(remove_cheapest([members for members in groups if len(members) < group] or groups))
    while spare := [[index] for members in groups if len(members) > group for index in members]:
        gone = remove_cheapest(spare)
        groups = [[index for index in members if index not in gone] for members in groups]
    return removed
