"""One model's size and quality, as `before`, `after` and `compare` report them."""

from dataclasses import dataclass, replace

from manyheads.calculator.configs.describe import describe_attention
from manyheads.errors import ManyheadsError
from manyheads.evaluation.quality import Quality
from manyheads.models.model import HookedModel

_COLLAPSED_PERPLEXITY, _COLLAPSED_COPYING, _COLLAPSED_ACCURACY, _COLLAPSED_AGREEMENT = 2.0, 0.5, 0.1, 0.8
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
    cached, dtype = _cached_values(hooked), hooked.stored_dtype
    return Profile(
        **vars(quality),
        heads=len(hooked.heads),
        kv_heads=sum(layer.kv_heads for layer in hooked.layers),
        parameters=sum(parameter.numel() for parameter in hooked.model.parameters()),
        cache_bytes_per_token=None if cached is None else cached[False] * dtype.itemsize,
        cross_cache_bytes_per_token=None if cached is None else cached[True] * dtype.itemsize,
    )


def collapse_warnings(before: Profile, after: Profile) -> list[str]:
    signs = []
    if before.perplexity and after.perplexity:
        if after.perplexity > _COLLAPSED_PERPLEXITY * before.perplexity:
            signs.append(f"perplexity is {after.perplexity / before.perplexity:,.1f} times what it was")
    elif before.accuracy is not None and after.accuracy is not None:
        if after.accuracy < before.accuracy - _COLLAPSED_ACCURACY:
            signs.append(f"accuracy fell from {before.accuracy:.0%} to {after.accuracy:.0%}")
    elif after.agreement is not None and after.agreement < _COLLAPSED_AGREEMENT:
        signs.append(f"only {after.agreement:.0%} of its answers are the original's")
    if (before.copying or 0) > _COULD_COPY and (after.copying or 0) < _COLLAPSED_COPYING * (
        before.copying or 0
    ):
        signs.append(f"copying from the context fell from {before.copying:.0%} to {after.copying:.0%}")
    if not signs:
        return []
    return [
        f"Quality has collapsed: {', and '.join(signs)}. Take away less, or fit on more text with --fit full."
    ]


def _cached_values(hooked: HookedModel) -> dict[bool, int] | None:
    """Values a token, by whether they are cross-attention's. In the middle of an edit the config is out of date,
    so the head counts come from the layers."""
    try:
        described = describe_attention(hooked.model.config.to_dict()).layers
    except ManyheadsError:
        return None
    live = {(layer.spec.stack, layer.index): layer for layer in hooked.layers if layer.spec}
    values = {False: 0, True: 0}
    for each in described:
        if layer := live.get((each.stack, each.index)):
            each = replace(each, heads=len(layer.head_ids), kv_heads=layer.kv_heads)
        values[each.cross] += each.cached_values
    return values
