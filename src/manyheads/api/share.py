"""`manyheads.share`."""

from os import PathLike
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.edit.fit.fitter import Fit
from manyheads.edit.fit.layerwise import apply_plan
from manyheads.edit.session import EditSession
from manyheads.edit.sharing.grouping import cheapest_groups, equal_groups, neighbours
from manyheads.edit.sharing.mergers import averaged, caching_layers, kv_budget, mergers_for, require_divisor
from manyheads.edit.working_copy import working_copy
from manyheads.errors import ManyheadsError
from manyheads.files.records import Columns
from manyheads.models.layers import Layer
from manyheads.models.loading import LoadOptions
from manyheads.models.opening import ModelSource
from manyheads.models.weights.views import HeadWeights, read_weights
from manyheads.progress import track
from manyheads.units import parse_count, parse_share


def share(
    model: ModelSource,
    *,
    tokenizer: Any = None,
    kv_heads: int | str | None = None,
    cache: float | str | None = None,
    method: str = "fit",
    fit: str | None = None,
    data: Any = None,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    label_column: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    inplace: bool = False,
    resume: str | PathLike[str] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Edited:
    """Share keys and values: `kv_heads` in every layer, or a share `cache` of them spent where it costs least.

    The method "fit" finds the groups and merges them in closed form, and then fits as `prune` does. "mean" averages
    neighbours, and is left unfitted unless `fit` is given.
    """
    if (kv_heads is None) == (cache is None):
        raise ManyheadsError("give exactly one of --kv-heads and --cache")
    if method not in ("fit", "mean"):
        raise ManyheadsError(f"--method is fit or mean, not {method!r}")
    if method == "mean" and cache is not None:
        raise ManyheadsError(
            "--cache goes by measured cost, and --method mean measures nothing; use --kv-heads"
        )
    count = None if kv_heads is None else parse_count(kv_heads, "--kv-heads")
    budget = None if cache is None else parse_share(cache, "--cache")
    effort = Fit.named(fit or ("none" if method == "mean" else "full"))
    data_options = DataOptions(
        data, Columns(column, pair_column, target_column, label_column), tokens, context
    )
    settings = ({"kv_heads": count} if count else {"cache": budget}) | {
        "method": method,
        "fit": effort,
        "seed": seed,
    }
    only_averages = method == "mean" and effort == Fit.NONE
    load_options, needs_text = (
        LoadOptions(device, dtype, trust_remote_code),
        not only_averages or data is not None,
    )
    with working_copy(
        model, tokenizer, load_options, "share", inplace=inplace, needs_text=needs_text
    ) as working:
        session, layers = (
            EditSession(working, "share", settings, data_options, effort, seed, resume),
            caching_layers(working.hooked),
        )
        if count:
            require_divisor(layers, count)
            layers = [layer for layer in layers if layer.kv_heads > count]
        total = kv_budget(layers, budget) if budget else 0
        if layers and not only_averages:
            session.require_calibration()

        before = session.begin()
        mergers = mergers_for(session.fitter, layers) if layers and method == "fit" else {}
        if not count:
            costs = {layer: merger.cost for layer, merger in mergers.items()}
            groups = cheapest_groups({layer: layer.kv_heads for layer in layers}, total, costs)
        elif method == "fit":
            groups = {
                layer: equal_groups(layer.kv_heads, count, mergers[layer].cost)
                for layer in track(layers, "Grouping")
            }
        else:
            groups = {layer: neighbours(layer.kv_heads, count) for layer in layers}

        def plan(layer: Layer) -> HeadWeights | None:
            if layer not in groups or len(groups[layer]) == layer.kv_heads:
                return None
            return (mergers.pop(layer).merged if method == "fit" else averaged)(
                read_weights(layer), groups[layer]
            )

        if layers and effort != Fit.NONE:
            session.fitter.apply(plan, effort, far=True)
        else:
            apply_plan(working.hooked, plan)
        return session.finish(before, [], {})
