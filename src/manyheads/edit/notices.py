"""What `prune` and `share` tell the user, or refuse, before their long work."""

from collections.abc import Mapping, Sequence

from manyheads.errors import ManyheadsError
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.rotary import has_rope
from manyheads.models.windows import is_windowed
from manyheads.runtimes.transformers.formats import will_be_bundled
from manyheads.runtimes.transformers.runtime import BUNDLED_NOTICE

# The shares of the KV heads at or below which GPT-2 and SmolLM2 lost much of what they could do.
_DEEP_CUT = 1 / 4
_DEEP_CUT_UNDER_ROPE = 1 / 2
_SHORTEST_WINDOWED_CONTEXT = 512  # below this there is too little cache for a window to save


def require_unwindowed(hooked: HookedModel, command: str) -> None:
    if is_windowed(hooked.layers):
        raise ManyheadsError(
            f"{hooked.name} has windows, which were chosen for its present heads; run {command} on the model that "
            "it was made from, and window last"
        )


def bundled_notice(hooked: HookedModel, shapes: Mapping[Layer, tuple[int, int]]) -> str | None:
    """`shapes` are the heads and KV heads that layers are about to have."""
    if not will_be_bundled(hooked.model, hooked.layers, shapes):
        return None
    return BUNDLED_NOTICE


def wreck_notice(hooked: HookedModel, layers: Sequence[Layer], kept_kv_heads: int) -> str | None:
    """For a cut so deep that `window`, which changes no weight, is the better way to the same cache."""
    if hooked.kind != Kind.CAUSAL or hooked.context < _SHORTEST_WINDOWED_CONTEXT or not layers:
        return None
    kept = kept_kv_heads / sum(layer.kv_heads for layer in layers)
    if kept > (_DEEP_CUT_UNDER_ROPE if has_rope(hooked) else _DEEP_CUT):
        return None
    return (
        f"Keeping {kept:.0%} of this model's KV heads is likely to cost it many facts and much of its recall in long "
        f"texts. `manyheads window --cache {kept:.0%}` keeps as much of the cache and changes no weight, though its "
        "result runs only in transformers."
    )
