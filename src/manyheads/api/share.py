"""`manyheads.share`."""

from os import PathLike
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.edit.fit.layerwise import apply_plan
from manyheads.edit.lock import claimed
from manyheads.edit.notices import bundled_notice, require_unwindowed, wreck_notice
from manyheads.edit.session import EditSession
from manyheads.edit.settings import Effort, FitSettings
from manyheads.edit.sharing.grouping import cheapest_equal_groups, cheapest_groups, equal_groups, neighbours
from manyheads.edit.sharing.mergers import merge_plan, mergers_for
from manyheads.edit.sharing.request import (
    caching_layers,
    even_count,
    kv_budget,
    require_divisor,
    require_loadable,
)
from manyheads.edit.working_copy import working_copy
from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Columns
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource
from manyheads.models.layers import Layer
from manyheads.progress import track
from manyheads.runtimes.registry import require_runtime, shape_rules
from manyheads.units import parse_count, parse_share


def share(
    model: ModelSource,
    *,
    tokenizer: Any = None,
    kv_heads: int | str | None = None,
    cache: float | str | None = None,
    method: str = "fit",
    fit: str | FitSettings | None = None,
    for_runtime: str | None = None,
    data: Any = None,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    inplace: bool = False,
    resume: str | PathLike[str] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Edited:
    """Share keys and values: `kv_heads` in every layer, or a share `cache` of them spent where it costs least.

    The method "fit" finds the groups and merges them in closed form, and then fits as `prune` does. "mean" averages
    neighbours, and is left unfitted unless `fit` is given. `for_runtime` is "llama.cpp" or "vllm", to keep to the
    shapes that this runtime loads.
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
    settings = FitSettings.of(fit or ("none" if method == "mean" else "full"))
    request: dict[str, Any] = {"kv_heads": count} if count else {"cache": budget}
    request |= {"method": method, "fit": settings.effort, "seed": seed}
    if for_runtime is not None:
        require_runtime(for_runtime)
        request["for_runtime"] = for_runtime
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    load_options = LoadOptions(device, dtype, trust_remote_code, revision)
    calibrates = method == "fit" or settings.effort != Effort.NONE
    needs_text = calibrates or data is not None

    with (
        claimed(resume),
        working_copy(
            model, tokenizer, load_options, "share", inplace=inplace, needs_text=needs_text
        ) as working,
    ):
        hooked = working.hooked
        require_unwindowed(hooked, "share")
        layers = caching_layers(hooked)
        rules = shape_rules(for_runtime, hooked.config_fields()) if for_runtime else None
        total = kv_budget(layers, budget) if budget else 0
        if rules:
            require_loadable(hooked.layers, rules)
        if budget and rules and rules.same_in_every_layer:
            count = even_count(layers, total)
        if count:
            require_divisor(layers, count)
            layers = [layer for layer in layers if layer.kv_heads > count]
        calibrates = calibrates and bool(layers)
        session = EditSession(working, "share", request, data_options, seed, resume)
        session.read_text(required=calibrates)
        _announce(session, layers, count, total)
        if calibrates:
            session.plan_fit(settings, merging=True)
        before = session.measure_before()

        # Calibrate.
        fitter = session.calibrate(settings) if calibrates else None
        mergers = mergers_for(fitter, layers) if fitter and method == "fit" else {}

        # Group.
        costs = {layer: merger.cost for layer, merger in mergers.items()}
        if not count:
            search = cheapest_equal_groups if rules else cheapest_groups
            groups = search({layer: layer.kv_heads for layer in layers}, total, costs)
        elif method == "fit":
            groups = {
                layer: equal_groups(layer.kv_heads, count, costs[layer])
                for layer in track(layers, "Grouping")
            }
        else:
            groups = {layer: neighbours(layer.kv_heads, count) for layer in layers}
        del costs  # so that each layer's statistics are freed once it is merged

        # Merge and fit, from the first layer up.
        plan = merge_plan(groups, mergers)
        if fitter:
            fitter.fit(plan, settings.effort, merging=True)
        else:
            apply_plan(hooked, plan)
        return Edited._of(session, before, session.measure_after())


def _announce(session: EditSession, layers: list[Layer], count: int | None, total: int) -> None:
    hooked = session.working.hooked
    notices = [wreck_notice(hooked, layers, count * len(layers) if count else total)]
    if count:
        notices.append(bundled_notice(hooked, {layer: (len(layer.head_ids), count) for layer in layers}))
    for notice in filter(None, notices):
        session.announce(notice)
