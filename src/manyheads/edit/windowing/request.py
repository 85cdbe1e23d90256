"""Check a request of `window` before any work, and say in words what came of it."""

import re
from collections.abc import Iterable

from manyheads.errors import ManyheadsError
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel
from manyheads.plan import WIDTHS, Plan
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


def parse_widths(bits: int | str | Iterable[int] | None) -> list[int]:
    """The bits that the far past may have, where 0 drops it."""
    known = [0, *WIDTHS]
    if bits is None:
        return known
    given = (
        re.findall(r"[^\s,]+", bits)
        if isinstance(bits, str)
        else bits
        if isinstance(bits, Iterable)
        else [bits]
    )
    words = {str(word) for word in given}
    if not words or not words <= set(map(str, known)):
        raise ManyheadsError(
            f"--bits lists widths out of {', '.join(map(str, known))}, such as 0,2,4, and not {bits!r}"
        )
    return sorted(map(int, words))


def describe_plan(plan: Plan, present: Plan, context: int) -> str:
    if plan == present:
        return "No window fits within this budget, so the model is unchanged; try a larger --max-drop."
    keeps = [keep for layer in plan.layers for keep in layer.keeps]
    rounded = [keep.bits for keep in keeps if keep.bits]
    whole = sum(keep.window is None for keep in keeps)
    counts = [f"{whole} keep every token exactly", f"{len(keeps) - whole - len(rounded)} drop their far past"]
    if rounded:
        key_bits, value_bits = (sum(widths) / len(rounded) for widths in zip(*rounded, strict=True))
        counts.append(
            f"{len(rounded)} keep it in {key_bits:.1f} bits for keys and {value_bits:.1f} for values, on average"
        )
    share = plan.cache_bytes(context) / present.cache_bytes(context)
    return (
        f"After {context:,} tokens the cache is {share:.1%} of what it was. Of {len(keeps)} KV heads, "
        f"{', '.join(counts[:-1])} and {counts[-1]}."
    )
