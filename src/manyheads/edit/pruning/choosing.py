"""Which heads to remove."""

from collections.abc import Mapping, Sequence
from functools import partial

from manyheads.checkpoints.formats import shares_position_bias
from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.statistics import output_moments
from manyheads.edit.pruning.amount import groups_of, uniform_shapes
from manyheads.edit.pruning.surgeon import Surgeon
from manyheads.heads import HeadId
from manyheads.models.layers import Layer
from manyheads.models.weights.views import bias_of


class Chooser:
    """Measures the intact model once, and then says which heads go for any count."""

    def __init__(self, fitter: Fitter, *, repaired: bool, uniform: bool) -> None:
        self._hooked = fitter.task.hooked
        self._repaired = repaired
        with fitter.fast():
            measure = partial(output_moments, fitter.task, fitter.statistics_batches(), fitter.seed)
            self._moments = fitter.journal.remember("moments", measure)
        self._order = None if uniform else removal_order(self._surgeons())

    def heads(self, count: int) -> list[HeadId]:
        """Ask while the model is intact."""
        if self._order is not None:
            return self._order[:count]
        layers = self._hooked.layers
        kv_heads, group = uniform_shapes(layers)[(len(self._hooked.heads) - count) // len(layers)]
        return uniform_removal(
            self._surgeons(), kv_heads, group, in_step=shares_position_bias(self._hooked.model)
        )

    def _surgeons(self) -> dict[Layer, Surgeon]:
        surgeons = {}
        for layer in self._hooked.live_layers:
            outputs = self._moments[f"{layer.name}.outputs"]
            gradients = self._moments[f"{layer.name}.gradients"]
            has_bias = bias_of(layer.out) is not None
            surgeons[layer] = Surgeon(
                outputs, gradients, layer.d_head, bias=has_bias, repaired=self._repaired
            )
        return surgeons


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
    tied: dict[str, list[Layer]] = {}
    for layer in surgeons:
        tied.setdefault(layer.stack if in_step and layer.stack != "cross" else layer.name, []).append(layer)
    removed = []
    for layers in tied.values():
        indices = _thin([surgeons[layer] for layer in layers], layers[0].kv_of_head, kv_heads, group)
        removed += [layer.heads[index] for layer in layers for index in indices]
    return removed


def _thin(surgeons: Sequence[Surgeon], kv_of_head: Sequence[int], kv_heads: int, group: int) -> list[int]:
    removed: list[int] = []

    def remove_cheapest(candidates: list[list[int]]) -> list[int]:
        indices = min(candidates, key=lambda indices: sum(surgeon.cost(indices) for surgeon in surgeons))
        for surgeon in surgeons:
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
