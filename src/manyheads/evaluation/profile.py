"""One model's size and quality, as `before`, `after` and `compare` report them."""

from dataclasses import dataclass, replace

from manyheads.calculator.configs.describe import describe_attention
from manyheads.errors import ManyheadsError
from manyheads.evaluation.quality import Quality
from manyheads.models.model import HookedModel

_COLLAPSED_PERPLEXITY_RATIO = 2.0
_COLLAPSED_COPYING_RATIO = 0.5
_COLLAPSED_ACCURACY_DROP = 0.1
_COLLAPSED_AGREEMENT = 0.8
_COULD_COPY = 0.2


@dataclass(frozen=True, kw_only=True)
class Profile(Quality):
    heads: int
    kv_heads: int
    parameters: int
    cache_bytes_per_token: int | None
    cross_cache_bytes_per_token: int | None


def profile(hooked: HookedModel, quality: Quality) -> Profile:
    """The cache is counted in the dtype that the model is stored in."""
    return Profile(
        **vars(quality),
        heads=len(hooked.heads),
        kv_heads=sum(layer.kv_heads for layer in hooked.layers),
        parameters=hooked.parameter_count(),
        cache_bytes_per_token=_cache_bytes_per_token(hooked, cross=False),
        cross_cache_bytes_per_token=_cache_bytes_per_token(hooked, cross=True),
    )


def collapse_warnings(before: Profile, after: Profile) -> list[str]:
    signs = []
    if before.perplexity and after.perplexity:
        if after.perplexity > _COLLAPSED_PERPLEXITY_RATIO * before.perplexity:
            signs.append(f"perplexity is {after.perplexity / before.perplexity:,.1f} times what it was")
    elif before.accuracy is not None and after.accuracy is not None:
        if after.accuracy < before.accuracy - _COLLAPSED_ACCURACY_DROP:
            signs.append(f"accuracy fell from {before.accuracy:.0%} to {after.accuracy:.0%}")
    elif after.agreement is not None and after.agreement < _COLLAPSED_AGREEMENT:
        signs.append(f"only {after.agreement:.0%} of its answers are the original's")
    copied = before.copying or 0
    if copied > _COULD_COPY and (after.copying or 0) < _COLLAPSED_COPYING_RATIO * copied:
        signs.append(f"copying from the context fell from {before.copying:.0%} to {after.copying:.0%}")
    if not signs:
        return []
    return [
        f"Quality has collapsed: {', and '.join(signs)}. Take away less, or fit on more text with --fit full."
    ]


def _cache_bytes_per_token(hooked: HookedModel, *, cross: bool) -> int | None:
    """In the middle of an edit the config is out of date, so the head counts come from the layers."""
    try:
        shapes = describe_attention(hooked.config_fields()).layers
    except ManyheadsError:  # The calculator does not know this kind of config.
        return None
    layers = {(layer.spec.stack, layer.index): layer for layer in hooked.layers if layer.spec}
    values = 0
    for shape in shapes:
        layer = layers.get((shape.stack, shape.index))
        if layer is not None:
            shape = replace(shape, heads=len(layer.head_ids), kv_heads=layer.kv_heads)
        if shape.cross == cross:
            values += shape.cached_values
    return values * hooked.stored_dtype.itemsize
