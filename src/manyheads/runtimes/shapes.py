"""The attention shapes that a runtime loads as they are, with no padding and no custom code."""

from collections import Counter
from dataclasses import dataclass

from manyheads.plan import Plan


@dataclass(frozen=True)
class ShapeRules:
    """All KV heads of one layer must serve the same number of heads. These are a runtime's further rules."""

    same_in_every_layer: bool
    empty_layers: bool = False  # whether a layer other than the first may lose all its heads
    head_counts: frozenset[int] | None = None  # the only numbers of heads that a layer may have

    def allows(self, layer_index: int, heads: int, kv_heads: int) -> bool:
        """Whether one layer may have `kv_heads` equal groups, with `heads` heads in all."""
        if heads == 0:
            return self.empty_layers and layer_index > 0
        return heads % kv_heads == 0 and (self.head_counts is None or heads in self.head_counts)

    def loads(self, plan: Plan) -> bool:
        shapes = [(len(layer.heads), layer.kv_heads) for layer in plan.layers]
        if self.same_in_every_layer and len(set(shapes)) > 1:
            return False
        equal_groups = all(len(set(Counter(layer.kv_of_head).values())) <= 1 for layer in plan.layers)
        return equal_groups and all(self.allows(index, *shape) for index, shape in enumerate(shapes))
