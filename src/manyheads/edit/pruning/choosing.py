"""Which heads to remove."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial

from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.statistics import output_moments
from manyheads.edit.pruning.surgeon import Surgeon
from manyheads.edit.shapes import cheapest_picks, equal_shapes, groups_of, uniform_shapes
from manyheads.heads import HeadId
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer
from manyheads.models.media import Medium
from manyheads.models.speech import timestamp_heads
from manyheads.models.weights.views import bias_of
from manyheads.runtimes.shapes import ShapeRules
from manyheads.runtimes.transformers.formats import shares_position_bias


class Chooser:
    """Measures the intact model once, and then says which heads go for any count."""

    def __init__(
        self, fitter: Fitter, *, repaired: bool, uniform: bool, rules: ShapeRules | None = None
    ) -> None:
        self._hooked = fitter.task.hooked
        images = self._hooked.medium == Medium.IMAGES
        # In an image encoder, heads seem to stand in for one another on a few photographs, and fail to on others.
        self._repaired = repaired and not (images and self._hooked.kind == Kind.EMBEDDING)
        with fitter.fast():
            measure = partial(
                output_moments,
                fitter.task,
                fitter.statistics_batches(),
                fitter.seed,
                fitter.settings.most_confidence,
            )
            self._moments = fitter.journal.remember("moments", measure)
        self._rules = rules
        # The text does not show what word timestamps need, so the heads that give them are spared.
        spared = timestamp_heads(self._hooked.model, self._hooked.layers)
        # A few photographs leave most of what the upper layers know unused, so whole layers would look free.
        self._order = None if uniform or rules else removal_order(self._surgeons(), spared, evenly=images)
        self._picks = None
        if rules and not uniform:
            surgeons = self._surgeons()
            options = [equal_removals(layer, surgeons.get(layer), rules) for layer in self._hooked.layers]
            self._picks = cheapest_picks(options)

    def heads(self, count: int) -> list[HeadId]:
        """Ask while the model is intact."""
        if self._order is not None:
            return self._order[:count]
        if self._picks is not None:
            return [head for heads in self._picks[count] for head in heads]
        layers = self._hooked.layers
        kv_heads, group = uniform_shapes(layers, self._rules)[
            (len(self._hooked.heads) - count) // len(layers)
        ]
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


def removal_order(
    surgeons: Mapping[Layer, Surgeon], spared: Sequence[HeadId] = (), *, evenly: bool = False
) -> list[HeadId]:
    """All heads, as they go when the cheapest of any layer is always taken next. The `spared` go last.

    With `evenly`, no layer loses another head before all have lost as many.
    """
    costs = {
        layer: {index: surgeon.cost([index]) for index in range(len(layer.head_ids))}
        for layer, surgeon in surgeons.items()
    }
    order = []
    while any(costs.values()):
        candidates = [(layer, index) for layer, remaining in costs.items() for index in remaining]
        others = [
            (layer, index) for layer, index in candidates if not spared or layer.heads[index] not in spared
        ]
        candidates = others or candidates
        if evenly:
            fewest = min(len(surgeons[layer].removed) for layer, _ in candidates)
            candidates = [
                (layer, index) for layer, index in candidates if len(surgeons[layer].removed) == fewest
            ]
        layer, index = min(candidates, key=lambda candidate: costs[candidate[0]][candidate[1]])
        order.append(layer.heads[index])
        surgeons[layer].remove([index])
        costs[layer] = {other: surgeons[layer].cost([other]) for other in costs[layer] if other != index}
    return order


def equal_removals(
    layer: Layer, surgeon: Surgeon | None, rules: ShapeRules
) -> dict[int, tuple[float, list[HeadId]]]:
    """For each number of heads that can go and leave a shape that `rules` allow: the least cost, and those heads."""
    if surgeon is None:  # the layer is empty already
        return {0: (0.0, [])}
    allowed = set(equal_shapes(layer, rules))
    found: dict[int, tuple[float, list[HeadId]]] = {}
    groups = groups_of(layer.kv_of_head)
    while True:
        # With this many KV heads, thin all groups to each size in turn.
        thinner, thinned = deepcopy(surgeon), groups
        for size in range(min(map(len, groups)), 0, -1) if groups else [0]:
            thinned = _thinned([thinner], thinned, size)
            count = len(thinner.removed)
            if (len(groups), size) in allowed and (count not in found or thinner.spent < found[count][0]):
                found[count] = thinner.spent, [layer.heads[index] for index in thinner.removed]
        if not groups:
            return found
        smallest = [members for members in groups if len(members) == min(map(len, groups))]
        gone = _remove_cheapest([surgeon], smallest)
        groups = [members for members in groups if members != gone]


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
        tied_surgeons = [surgeons[layer] for layer in layers]
        groups = groups_of(layers[0].kv_of_head)
        while len(groups) > kv_heads:
            too_small = [members for members in groups if len(members) < group]
            groups.remove(_remove_cheapest(tied_surgeons, too_small or groups))
        _thinned(tied_surgeons, groups, group)
        removed += [layer.heads[index] for layer in layers for index in surgeons[layer].removed]
    return removed


def _thinned(surgeons: Sequence[Surgeon], groups: list[list[int]], size: int) -> list[list[int]]:
    """Remove the cheapest heads until no group is larger than `size`."""
    while spare := [[index] for members in groups if len(members) > size for index in members]:
        gone = _remove_cheapest(surgeons, spare)
        groups = [[index for index in members if index not in gone] for members in groups]
    return groups


def _remove_cheapest(surgeons: Sequence[Surgeon], candidates: list[list[int]]) -> list[int]:
    indices = min(candidates, key=lambda indices: sum(surgeon.cost(indices) for surgeon in surgeons))
    for surgeon in surgeons:
        surgeon.remove(indices)
    return indices
