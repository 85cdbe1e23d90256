"""Check a request for windows before any work, and say in words what came of it."""

from collections import Counter

from manyheads.edit.windowing.options import Choice, Options
from manyheads.errors import ManyheadsError
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel
from manyheads.models.windows import SINK_TOKENS
from manyheads.units import parse_count

DEFAULT_CONTEXT = 2048
_SHORTEST_CONTEXT = 64  # a document must hold some text, a needle and its question


def require_decoder(hooked: HookedModel) -> None:
    if hooked.has_decoder:
        raise ManyheadsError(
            f"{hooked.name} is an encoder-decoder, and window serves only decoders; share makes its cache smaller"
        )
    if not hooked.causal:
        raise ManyheadsError(f"{hooked.name} is an encoder, which keeps no cache to shrink; try prune")
    if hooked.kind != Kind.CAUSAL:
        raise ManyheadsError(
            f"window needs a model that writes text, and {hooked.name} is a {hooked.kind}, which keeps no cache "
            "between tokens; try prune"
        )


def window_context(hooked: HookedModel, context: int | str | None) -> int:
    """The length of text that the windows are chosen for."""
    length = min(DEFAULT_CONTEXT, hooked.context) if context is None else parse_count(context, "--context")
    if length > hooked.context:
        raise ManyheadsError(f"--context {length} is past this model's limit of {hooked.context} tokens")
    if length < _SHORTEST_CONTEXT:
        raise ManyheadsError(
            f"window needs a --context of at least {_SHORTEST_CONTEXT} tokens to test recall in, not {length}"
        )
    return length


def windows_by_head(options: Options, choice: Choice) -> dict[str, int | None]:
    return {
        str(head): windows[kv_head]
        for layer, windows in options.chosen(choice).items()
        for head, kv_head in zip(layer.heads, layer.kv_of_head, strict=True)
    }


def describe_windows(options: Options, choice: Choice, context: int) -> str:
    if options.share(choice) == options.share(options.unchanged()):
        return "No window fits within this budget, so the model is unchanged; try a larger --max-drop."
    counts = Counter(window for windows in options.chosen(choice).values() for window in windows)
    whole = counts.pop(None, 0)
    lengths = ", ".join(
        f"{window:,} {'token' if window == 1 else 'tokens'} in {count}"
        for window, count in sorted(counts.items(), reverse=True)
    )
    return (
        f"After {context:,} tokens the cache is {options.share(choice):.1%} of what it was. Of {len(choice)} KV "
        f"heads, {whole} have no window. The others keep the first {SINK_TOKENS} tokens and the most recent ones: "
        f"{lengths}."
    )
