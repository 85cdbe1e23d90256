"""Which heads to remove. The model is measured once, and that serves for any count."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.statistics import output_moments
from manyheads.edit.pruning.surgeon import Surgeon
from manyheads.edit.shapes import cheapest_picks, equal_shapes, groups_of, uniform_shapes
from manyheads.models.kinds import Kind
from manyheads.models.layers import plan_of
from manyheads.models.media import Medium
from manyheads.models.speech import timestamp_heads
from manyheads.models.weights.views import bias_of
from manyheads.plan import LayerPlan, Plan
from manyheads.runtimes.shapes import ShapeRules
from manyheads.runtimes.transformers.formats import shares_position_bias

Place = tuple[str, int]  # a layer's name, and a head's index among its present heads


@dataclass(frozen=True)
class HeadStatistics:
    plan: Plan
    surgeons: dict[str, partial[Surgeon]]  # for each layer that has heads. A search uses its surgeons up
    spared: set[Place]  # these go last
    evenly: bool  # no layer loses another head before all have lost as many
    in_step: bool  # a uniform shape takes the same heads from all self-attention layers of a stack


def measure_heads(fitter: Fitter, *, repaired: bool) -> HeadStatistics:
    hooked = fitter.task.hooked
    images = hooked.medium == Medium.IMAGES
    # In an image encoder, heads seem to stand in for one another on a few photographs, and fail to on others.
    repaired = repaired and not (images and hooked.kind == Kind.EMBEDDING)
    with fitter.fast():
        batches, confidence = fitter.statistics_batches(), fitter.settings.most_confidence
        moments = fitter.journal.remember(
            "moments", partial(output_moments, fitter.task, batches, fitter.seed, confidence)
        )
    surgeons = {
        layer.plan.name: partial(
            Surgeon,
            moments[f"{layer.name}.outputs"],
            moments[f"{layer.name}.gradients"],
            layer.d_head,
            bias=bias_of(layer.out) is not None,
            repaired=repaired,
        )
        for layer in hooked.live_layers
    }
    # The text does not show what word timestamps need, so the heads that give them are spared.
    timing = timestamp_heads(hooked.model, hooked.layers)
    spared = {
        (layer.plan.name, layer.heads.index(head))
        for layer in hooked.layers
        for head in timing
        if head in layer.heads
    }
    # A few photographs leave most of what the upper layers know unused, so whole layers would look free.
    return HeadStatistics(
        plan_of(hooked.layers), surgeons, spared, evenly=images, in_step=shares_position_bias(hooked.model)
    )


class Chooser:
    def __init__(self, statistics: HeadStatistics, *, uniform: bool, rules: ShapeRules | None = None) -> None:
        self._statistics = statistics
        self._rules = rules
        self._order = self._picks = None
        if rules and not uniform:
            surgeons = self._surgeons()
            self._picks = cheapest_picks(
                [equal_removals(layer, surgeons.get(layer.name), rules) for layer in statistics.plan.layers]
            )
        elif not uniform:
            self._order = removal_order(
                statistics.plan, self._surgeons(), statistics.spared, evenly=statistics.evenly
            )

    def plan(self, count: int) -> Plan:
        """The best plan with `count` fewer heads."""
        gone = set(self._places(count) if count else ())
        return Plan(
            tuple(
                layer.keeping(
                    [head for index, head in enumerate(layer.heads) if (layer.name, index) not in gone]
                )
                for layer in self._statistics.plan.layers
            )
        )

    def _places(self, count: int) -> list[Place]:
        if self._order is not None:
            return self._order[:count]
        if self._picks is not None:
            return [place for places in self._picks[count] for place in places]
        layers = self._statistics.plan.layers
        kept = sum(len(layer.heads) for layer in layers) - count
        kv_heads, group = uniform_shapes(layers, self._rules)[kept // len(layers)]
        return uniform_removal(layers, self._surgeons(), kv_heads, group, in_step=self._statistics.in_step)

    def _surgeons(self) -> dict[str, Surgeon]:
        return {name: make() for name, make in self._statistics.surgeons.items()}


def removal_order(
    plan: Plan, surgeons: Mapping[str, Surgeon], spared: Collection[Place], *, evenly: bool
) -> list[Place]:
    """All heads, as they go when the cheapest of any layer is always taken next."""
    costs = {
        (name, index): surgeon.cost([index])
        for name, surgeon in surgeons.items()
        for index in range(len(plan.layer(name).heads))
    }
    order = []
    while costs:
        candidates = [place for place in costs if place not in spared] or list(costs)
        if evenly:
            fewest = min(len(surgeons[name].removed) for name, _ in candidates)
            candidates = [place for place in candidates if len(surgeons[place[0]].removed) == fewest]
        name, index = place = min(candidates, key=costs.__getitem__)
        order.append(place)
        surgeons[name].remove([index])
        del costs[place]
        costs |= {other: surgeons[name].cost([other[1]]) for other in costs if other[0] == name}
    return order


def equal_removals(
    layer: LayerPlan, surgeon: Surgeon | None, rules: ShapeRules
) -> dict[int, tuple[float, list[Place]]]:
    """For each number of heads that can go and leave a shape that `rules` allow: the least cost, and those heads."""
    if surgeon is None:  # the layer is empty already
        return {0: (0.0, [])}
    allowed = set(equal_shapes(layer, rules))
    found: dict[int, tuple[float, list[Place]]] = {}
    groups = groups_of(layer.kv_of_head)
    while True:
        # With this many KV heads, thin all groups to each size in turn.
        thinner, thinned = deepcopy(surgeon), groups
        for size in range(min(map(len, groups)), 0, -1) if groups else [0]:
            thinned = _thinned([thinner], thinned, size)
            count = len(thinner.removed)
            if (len(groups), size) in allowed and (count not in found or thinner.spent < found[count][0]):
                found[count] = thinner.spent, [(layer.name, index) for index in thinner.removed]
        if not groups:
            return found
        smallest = [members for members in groups if len(members) == min(map(len, groups))]
        gone = _remove_cheapest([surgeon], smallest)
        groups = [members for members in groups if members != gone]


def uniform_removal(
    layers: Sequence[LayerPlan], surgeons: Mapping[str, Surgeon], kv_heads: int, group: int, *, in_step: bool
) -> list[Place]:
    """The heads to remove so that every layer keeps `kv_heads` groups of `group` heads."""
    tied: dict[str, list[LayerPlan]] = {}
    for layer in layers:
        if layer.heads:
            tied.setdefault(layer.stack if in_step and not layer.is_cross else layer.name, []).append(layer)
    for together in tied.values():
        tied_surgeons = [surgeons[layer.name] for layer in together]
        groups = groups_of(together[0].kv_of_head)
        while len(groups) > kv_heads:
            too_small = [members for members in groups if len(members) < group]
            groups.remove(_remove_cheapest(tied_surgeons, too_small or groups))
        _thinned(tied_surgeons, groups, group)
    return [(name, index) for name, surgeon in surgeons.items() for index in surgeon.removed]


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
