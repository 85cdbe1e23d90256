"""How many KV heads a request to share comes to, checked before any work."""

from collections.abc import Sequence

from manyheads.calculator.widths import divisors
from manyheads.errors import ManyheadsError
from manyheads.models.layers import Layer
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.plan import Plan
from manyheads.runtimes.shapes import ShapeRules


def caching_layers(hooked: HookedModel) -> list[Layer]:
    layers = [layer for layer in hooked.live_layers if layer.causal or layer.in_decoder]
    if not layers or hooked.medium == Medium.IMAGES:
        raise ManyheadsError(f"{hooked.name} is an encoder, which keeps no cache to shrink; try prune")
    return layers


def require_divisor(layers: Sequence[Layer], kv_heads: int) -> None:
    counts = sorted({layer.kv_heads for layer in layers})
    possible = [count for count in divisors(counts[0]) if all(each % count == 0 for each in counts)]
    if kv_heads not in possible:
        advice = "; for layers of different counts --cache works, or prune with --uniform first"
        raise ManyheadsError(
            f"--kv-heads {kv_heads} does not divide the present {' and '.join(map(str, counts))} KV heads a "
            f"layer; the counts that do are {', '.join(map(str, possible))}{advice if len(counts) > 1 else ''}"
        )


def kv_budget(layers: Sequence[Layer], share: float) -> int:
    present = sum(layer.kv_heads for layer in layers)
    total = int(share * present + 1e-9)
    if total < len(layers):
        raise ManyheadsError(
            f"--cache {share:.1%} leaves less than one KV head a layer; the least is {len(layers) / present:.1%}"
        )
    return total


def require_loadable(plan: Plan, rules: ShapeRules) -> None:
    """Merging equal groups keeps a shape loadable, and cannot make it so."""
    if not rules.loads(plan):
        raise ManyheadsError(
            "the runtime cannot load this model's present shape; prune the original with the same --for first"
        )


def even_count(layers: Sequence[Layer], total: int) -> int:
    """The most KV heads a layer that all can have with no more than `total` in the model."""
    return max(count for count in divisors(layers[0].kv_heads) if count * len(layers) <= total)
