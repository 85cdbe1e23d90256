"""What an edit tells the user, or refuses, before its long work."""

import sys
from collections.abc import Mapping, Sequence

from manyheads.errors import ManyheadsError
from manyheads.launch import is_main_process
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer, plan_of
from manyheads.models.model import HookedModel
from manyheads.models.weights.rotary import has_rope
from manyheads.runtimes.transformers.formats import will_be_bundled
from manyheads.runtimes.transformers.runtime import BUNDLED_NOTICE

# The shares of the KV heads at or below which GPT-2 and SmolLM2 lost much of what they could do.
_DEEP_CUT = 1 / 4
_DEEP_CUT_UNDER_ROPE = 1 / 2
_SHORTEST_WINDOWED_CONTEXT = 512  # below this there is too little cache for a window to save


def announce(notes: Sequence[str]) -> None:
    if is_main_process() and sys.stderr is not None:
        for note in notes:
            print(f"note: {note}", file=sys.stderr)


def require_unwindowed(hooked: HookedModel, command: str) -> None:
    if plan_of(hooked.layers).is_windowed:
        raise ManyheadsError(
            f"{hooked.name} has windows, which were chosen for its present heads; run {command} on the model that "
            "it was made from, and window last"
        )


def bundled_notice(hooked: HookedModel, shapes: Mapping[Layer, tuple[int, int]]) -> list[str]:
    """`shapes` are the heads and KV heads that layers are about to have."""
    return [BUNDLED_NOTICE] if will_be_bundled(hooked.model, hooked.layers, shapes) else []


def deep_cut_notice(hooked: HookedModel, layers: Sequence[Layer], kept_kv_heads: int) -> list[str]:
    """For a cut so deep that `window`, which changes no weight, is the better way to the same cache."""
    if hooked.kind != Kind.CAUSAL or hooked.context < _SHORTEST_WINDOWED_CONTEXT or not layers:
        return []
    kept = kept_kv_heads / sum(layer.kv_heads for layer in layers)
    if kept > (_DEEP_CUT_UNDER_ROPE if has_rope(hooked) else _DEEP_CUT):
        return []
    return [
        f"Keeping {kept:.0%} of this model's KV heads is likely to cost it many facts and much of its recall in long "
        f"texts. `manyheads window --cache {kept:.0%}` keeps as much of the cache and changes no weight, though "
        "llama.cpp and ONNX Runtime cannot run its result."
    ]
