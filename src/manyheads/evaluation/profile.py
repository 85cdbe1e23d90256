"""One model's size, quality and abilities, as `before`, `after` and `compare` report them."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any

from manyheads.calculator.configs.describe import describe_attention
from manyheads.errors import ManyheadsError
from manyheads.evaluation.abilities.items import LONG_CONTEXT
from manyheads.evaluation.abilities.registry import ABILITIES
from manyheads.evaluation.abilities.scores import Scores, ability_figures
from manyheads.evaluation.quality import Quality
from manyheads.models.layers import plan_of
from manyheads.models.model import HookedModel

_COLLAPSED_PERPLEXITY_RATIO = 2.0
_COLLAPSED_COPYING_RATIO = 0.5
_COLLAPSED_ACCURACY_DROP = 0.1
_COLLAPSED_AGREEMENT = 0.8
_COLLAPSED_SIMILARITY = 0.7
_COULD_COPY = 0.2


# One field for each ability of the registry, so that a new one needs no change here.
_AbilityFigures: Any = make_dataclass(
    "_AbilityFigures",
    [(ability.key, float | None, field(default=None)) for ability in ABILITIES],
    bases=(Quality,),
    frozen=True,
    kw_only=True,
)


@dataclass(frozen=True, kw_only=True)
class Profile(_AbilityFigures):
    heads: int
    kv_heads: int
    parameters: int
    cache_bytes_per_token: int | None  # the mean over the long context
    cross_cache_bytes_per_token: int | None
    cache_bytes: int | None = None  # after a document of the long context
    context: int | None = None  # the length of the passages that a language model's quality is measured on
    contexts: dict[str, int] | None = (
        None  # that of the abilities' "long" and "short" documents, and of the "tasks"
    )
    task: dict[str, Any] | None = None  # the figures for --prompts
    errors: dict[str, float | None] | None = None  # each ability's sampling error
    change_errors: dict[str, float | None] | None = None  # the same for its change from the first model
    samples: list[dict[str, str]] | None = None


def profile(
    hooked: HookedModel,
    quality: Quality,
    scores: Scores | None = None,
    before: Scores | None = None,
    **figures: Any,
) -> Profile:
    """`before` holds the first model's scores on the same items. The cache is counted in the stored dtype."""
    return Profile(
        **vars(quality),
        **figures,
        **ability_figures(scores, before),
        **_cache_figures(hooked, scores),
        heads=len(hooked.heads),
        kv_heads=sum(layer.kv_heads for layer in hooked.layers),
        parameters=hooked.parameter_count(),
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
    elif after.similarity is not None and after.similarity < _COLLAPSED_SIMILARITY:
        signs.append(f"its embeddings have a cosine of only {after.similarity:.2f} to the original's")
    copied = before.copying or 0
    if copied > _COULD_COPY and (after.copying or 0) < _COLLAPSED_COPYING_RATIO * copied:
        signs.append(f"copying from the context fell from {before.copying:.0%} to {after.copying:.0%}")
    if not signs:
        return []
    return [
        f"Quality has collapsed: {', and '.join(signs)}. Take away less, or fit on more text with --fit full."
    ]


def _cache_figures(hooked: HookedModel, scores: Scores | None) -> dict[str, Any]:
    context = scores.contexts["long"] if scores else min(LONG_CONTEXT, hooked.context)
    try:
        held, per_source_token = _cache_bytes(hooked, context)
    except ManyheadsError:  # The calculator does not know this kind of config.
        return {"cache_bytes_per_token": None, "cross_cache_bytes_per_token": None}
    return {
        "cache_bytes_per_token": round(held / context),
        "cross_cache_bytes_per_token": per_source_token,
        "cache_bytes": held if scores else None,
    }


def _cache_bytes(hooked: HookedModel, context: int) -> tuple[int, int]:
    """After `context` tokens of its own, and for each token of an encoder."""
    size = hooked.stored_dtype.itemsize
    if hooked.layers[0].spec is None:
        # A family outside the table has no plan: it may cache a latent, or keys that no hook shows.
        shapes = describe_attention(hooked.config_fields()).layers
        own = [
            shape.cached_values * min(context, shape.window or context) for shape in shapes if not shape.cross
        ]
        return size * sum(own), size * sum(shape.cached_values for shape in shapes if shape.cross)
    plan = plan_of([layer for layer in hooked.layers if layer.causal or layer.in_decoder])
    cross = [layer.cache_bytes(1, size) for layer in plan.layers if layer.is_cross]
    return plan.cache_bytes(context, size), sum(cross)
