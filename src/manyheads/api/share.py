"""`manyheads.share`."""

from os import PathLike
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.edit import pipeline
from manyheads.edit.lock import claimed
from manyheads.edit.notices import bundled_notice, deep_cut_notice, require_unwindowed
from manyheads.edit.request import Request, read_text
from manyheads.edit.settings import Effort, FitSettings
from manyheads.edit.sharing.request import (
    caching_layers,
    even_count,
    kv_budget,
    require_divisor,
    require_loadable,
)
from manyheads.edit.sharing.sharing import Sharing
from manyheads.edit.working_copy import working_copy
from manyheads.edit.workload import announce_fit
from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Columns
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource
from manyheads.models.layers import plan_of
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
    prompts: Any = None,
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
    shapes that this runtime loads. `prompts` is your own task, which is scored before and after.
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
    asked: dict[str, Any] = {"kv_heads": count} if count else {"cache": budget}
    asked |= {"method": method, "fit": settings.effort, "seed": seed}
    if for_runtime is not None:
        require_runtime(for_runtime)
        asked["for_runtime"] = for_runtime
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    request = Request("share", asked, data_options, seed, resume, prompts=prompts)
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
            require_loadable(plan_of(hooked.layers), rules)
        if budget and rules and rules.same_in_every_layer:
            count = even_count(layers, total)
        if count:
            require_divisor(layers, count)
            layers = [layer for layer in layers if layer.kv_heads > count]
        calibrates = calibrates and bool(layers)
        text = read_text(request, hooked, calibrates=calibrates, gradient_steps=settings.takes_steps)
        if calibrates:
            announce_fit(hooked, text, settings, merging=True)
        notices = deep_cut_notice(hooked, layers, count * len(layers) if count else total)
        if count:
            notices += bundled_notice(hooked, {layer: (len(layer.head_ids), count) for layer in layers})
        names = [layer.plan.name for layer in layers]
        edit = Sharing(settings if calibrates else None, names, count, total, method, equal=rules is not None)
        return Edited._of(pipeline.run(edit, request, working, text, notices=notices))
