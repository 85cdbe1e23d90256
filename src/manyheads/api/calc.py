"""`calc`: the shapes, parameters, FLOPs and cache of attention, with no weights loaded."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from html import escape
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from manyheads.api.result import Result
from manyheads.calculator.configs.describe import describe_attention
from manyheads.calculator.configs.gguf_header import describe_gguf
from manyheads.calculator.costs import Costs, Workload, count_alike, parse_dtype
from manyheads.calculator.designs import Design, compare_designs
from manyheads.calculator.layers import AttentionLayer, ModelShape
from manyheads.calculator.overrides import ShapeOverrides
from manyheads.calculator.summary import Section, find_notes, find_warnings, layer_token_bytes, summarise
from manyheads.calculator.weights import Weights, parse_weights
from manyheads.errors import ManyheadsError
from manyheads.files.config import CONFIG_NAME, is_adapter, read_config
from manyheads.files.gguf_header import is_gguf, read_gguf_header
from manyheads.files.hub import is_hub_name
from manyheads.files.source import Source
from manyheads.loading.weight_count import count_checkpoint, count_gguf
from manyheads.report.summaries.serving import serving_sections, verdict
from manyheads.report.tables import html_table
from manyheads.runtimes.serving import Serving
from manyheads.units import format_bytes, parse_bytes, parse_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_CONTEXT = 4096
_LIMIT = 10**9


class Calculation(Result):
    """What `calc` found. `to_dict()` holds the rest: each layer, the other designs, what fits in `memory`."""

    def __init__(
        self,
        shape: ModelShape,
        costs: Costs,
        memory: int | None,
        weights: Weights | None,
        serving: Serving | None,
    ) -> None:
        workload = costs.workload
        self._shape = shape
        self._memory = memory
        self._costs = costs
        self._serving = serving
        self._designs = compare_designs(self._costs)
        self.d_head = _head_shape(self._costs)["d_head"]
        self.attention_parameters_per_layer = _common(layer.parameters for layer in self._costs.layers)
        self.attention_parameters = self._costs.parameters
        self.flops_per_token = self._costs.flops_per_token
        self.cache_bytes_per_token = self._costs.bytes_per_token
        self.cache_bytes = self._costs.cache_bytes
        self.state_bytes = workload.batch * shape.state_bytes
        self.weight_bytes = weights.bytes if weights else None
        self.fits = serving.fits if serving else None
        self.options = [asdict(option) for option in serving.options()] if serving else []
        self.notes = find_notes(shape)
        if weights:
            self.notes.append(
                f"All weights take {format_bytes(weights.bytes)}, counted from {weights.counted_from}."
            )
        if serving and any(option["fits"] for option in self.options):
            self.notes += serving.notes()
        self.warnings = find_warnings(shape, workload)

    def __repr__(self) -> str:
        return (
            f"<Calculation: {self.attention_parameters:,} attention parameters, "
            f"a cache of {format_bytes(self.cache_bytes)} at context {self._costs.workload.context:,}>"
        )

    def plot(self) -> "Figure":
        """A bar for the cache of each design."""
        from manyheads.report.plots.figures import draw_bars, new_figure  # matplotlib is slow to import

        workload = self._costs.workload
        title = f"The cache at {workload.context:,} tokens, for a batch of {workload.batch:,}"
        figure, [axes] = new_figure(title)
        names = [f"{design.name} (this model)" if design.current else design.name for design in self._designs]
        mebibytes = [design.costs.cache_bytes / 2**20 for design in self._designs]
        draw_bars(axes, names, mebibytes, "Cache (MiB)", number_format="{:,.6g}")
        return figure

    def _rows(self) -> list[dict[str, Any]]:
        return [self._design_fields(design) for design in self._designs]

    def _sections(self) -> list[Section]:
        if self._serving and self._memory is None:
            return serving_sections(self._serving)
        sections = summarise(self._shape, self._costs, self._designs, self._memory)
        return [*sections, *(serving_sections(self._serving) if self._serving else ())]

    def _remarks(self) -> list[str]:
        return [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)]

    def _repr_html_(self) -> str:
        tables = (
            f"<h4>{escape(part.title)}</h4>{html_table(part.header, part.rows, filter(None, [part.caption]))}"
            + "".join(f"<p>{escape(name)}</p><pre>{escape(line)}</pre>" for name, line in part.commands)
            for part in self._sections()
        )
        return "".join([*tables, *(f"<p>{escape(remark)}</p>" for remark in self._remarks())])

    def _fields(self) -> dict[str, Any]:
        costs = self._costs
        workload = costs.workload
        return {
            "context": workload.context,
            "source_context": workload.source_context or None,
            "batch": workload.batch,
            "dtype": workload.dtype,
            "memory_bytes": self._memory,
            **self._cost_fields(costs),
            "cache_bytes_uncapped": costs.uncapped_cache_bytes,
            "cache_bytes_per_token_past_window": costs.bytes_per_token_past_window,
            "cross_cache_bytes_per_token": costs.cross_bytes_per_token,
            "cross_cache_bytes": costs.cross_cache_bytes,
            "state_bytes_per_sequence": costs.state_bytes,
            "state_bytes": self.state_bytes,
            "layers": [_layer_fields(layer, workload) for layer in self._shape.layers],
            "designs": [self._design_fields(design) for design in self._designs],
            **self._serving_fields(),
            "notes": self.notes,
            "warnings": self.warnings,
        }

    def _serving_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {} if self.weight_bytes is None else {"weight_bytes": self.weight_bytes}
        if self._serving:
            fields |= {"device_memory_bytes": self._serving.memory, "fits": self.fits}
            fields |= {"verdict": verdict(self._serving), "options": self.options}
        return fields

    def _design_fields(self, design: Design) -> dict[str, Any]:
        return {"name": design.name, "current": design.current, **self._cost_fields(design.costs)}

    def _cost_fields(self, costs: Costs) -> dict[str, Any]:
        fields = {
            **_head_shape(costs),
            "attention_parameters_per_layer": _common(layer.parameters for layer in costs.layers),
            "attention_parameters": costs.parameters,
            "flops_per_token": costs.flops_per_token,
            "cache_bytes_per_token": costs.bytes_per_token,
            "cache_bytes": costs.cache_bytes,
            "crossover_context": costs.crossover_context,
        }
        if self._memory is None:
            return fields
        return {
            **fields,
            "max_context": costs.max_context(self._memory),
            "max_batch": costs.max_batch(self._memory),
        }


def calc(
    model: object = None,
    *,
    d_model: int | str | None = None,
    heads: int | str | None = None,
    kv_heads: int | str | None = None,
    d_head: int | str | None = None,
    layers: int | str | None = None,
    context: int | str | None = None,
    source_context: int | str | None = None,
    batch: int | str = 1,
    dtype: object = "bf16",
    memory: int | str | None = None,
    device_memory: int | str | None = None,
    weights: str | None = None,
    revision: str | None = None,
    encoding: str | None = None,
) -> Calculation:
    """Work out attention's shapes, parameters, FLOPs and cache, beside those of MHA, GQA and MQA.

    `model` is a Hub name, a folder, a config.json, a GGUF file, a loaded model, or its config as an object or a dict.
    Without it, give `d_model` and `heads`; with it, the numbers replace the model's own.
    `context` defaults to the model's longest. `memory`, such as "24GiB", asks what fits in such a cache.
    `device_memory` counts all weights too, in the form `weights`, and lists the ways of serving the model that fit.
    """
    overrides = ShapeOverrides.parse(
        d_model=d_model, heads=heads, kv_heads=kv_heads, d_head=d_head, layers=layers
    )
    workload = Workload(_DEFAULT_CONTEXT, _limited(batch, "batch"), parse_dtype(dtype))
    tokens = None if context is None else _limited(context, "context")
    source_tokens = None if source_context is None else _limited(source_context, "source_context")
    size = None if memory is None else parse_bytes(memory, "memory")
    device_size = None if device_memory is None else parse_bytes(device_memory, "device_memory")
    kind = None if weights is None else parse_weights(weights)
    counts_weights = device_size is not None or kind is not None
    if counts_weights and (model is None or overrides != ShapeOverrides()):
        raise ManyheadsError(
            "all weights can be counted only for a model as it is, so give one and no numbers for its shape; for a "
            "shape alone, --memory says what fits in a cache"
        )
    if revision is not None and not (isinstance(model, str) and is_hub_name(model)):
        raise ManyheadsError("--revision is for a model that is named on the Hub; leave it out")

    found = None if model is None else _find(model, revision, encoding)
    shape = overrides.apply(found.shape) if found else overrides.build()
    workload = replace(workload, context=tokens or shape.max_context or workload.context)
    if any(layer.cross for layer in shape.layers):
        workload = replace(workload, source_context=source_tokens or shape.source_context or workload.context)
    elif source_tokens:
        raise ManyheadsError("source_context is for cross-attention, and this model has none; leave it out")
    costs = Costs(count_alike(shape.layers), workload, shape.state_bytes)
    counted = serving = None
    if found and counts_weights:
        counted = (
            count_gguf(found.name, kind)
            if found.config is None
            else count_checkpoint(found.config, found.source, kind)
        )
        if device_size is not None:
            if revision:
                shape = replace(
                    shape, notes=(*shape.notes, f"Add --revision {revision} where a command names the model.")
                )
            serving = Serving(found.name, found.config, costs, counted, device_size, shape.max_context)
    return Calculation(shape, costs, size, counted, serving)


@dataclass(frozen=True)
class _Found:
    shape: ModelShape
    name: str  # for a command line
    config: Mapping[str, Any] | None = None  # a GGUF file has none
    source: Source | None = None  # the checkpoint that the config belongs to


def _find(model: object, revision: str | None, encoding: str | None) -> _Found:
    if not isinstance(model, str | os.PathLike):
        config = _config_of(model)
        return _Found(describe_attention(config), config.get("_name_or_path") or "MODEL", config)
    name = os.fspath(model)
    if is_gguf(name):
        return _Found(describe_gguf(read_gguf_header(name)), name)
    config = read_config(model, revision, encoding=encoding)
    notes: tuple[str, ...] = ()
    if is_adapter(config):
        name, revision = str(config["base_model_name_or_path"]), None
        config = read_config(name)
        notes = (f"This is an adapter; the figures are those of its base, {name}.",)
    shape = describe_attention(config)
    shape = replace(shape, notes=(*notes, *shape.notes))
    if PurePath(name).name == CONFIG_NAME:
        name = str(PurePath(name).parent)
    source = Source(name, revision)
    is_checkpoint = source.is_folder or is_hub_name(name)
    return _Found(shape, name, config, source) if is_checkpoint else _Found(shape, "MODEL", config)


def _config_of(model: object) -> Mapping[str, Any]:
    config: Any = getattr(model, "config", model)
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise ManyheadsError(
            f"calc takes a Hub name, a path, a transformers model or its config, not {type(model).__name__}; "
            "numbers go in keywords, such as d_model=4096, heads=32"
        )
    return config


def _limited(value: int | str, name: str) -> int:
    count = parse_count(value, name)
    if count > _LIMIT:
        raise ManyheadsError(f"{name} is over the limit of {_LIMIT:,}; calculate for less and multiply")
    return count


def _common(values: Iterable[int | None]) -> int | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _head_shape(costs: Costs) -> dict[str, int | None]:
    """Each number that all layers agree on. Latent attention has no KV heads, nor one head width."""
    return {
        "heads": _common(layer.heads for layer in costs.layers),
        "kv_heads": _common(None if layer.latent else layer.kv_heads for layer in costs.layers),
        "d_head": _common(None if layer.latent else layer.d_head for layer in costs.layers),
    }


def _layer_fields(layer: AttentionLayer, workload: Workload) -> dict[str, Any]:
    return {
        "name": layer.name,
        "heads": layer.heads,
        "kv_heads": None if layer.latent else layer.kv_heads,
        "d_head": layer.d_head,
        "window": layer.window,
        "kv_head_tokens": layer.kv_head_tokens or None,
        "kv_head_bits": [keep.bits and list(keep.bits) for keep in layer.plan.keeps] if layer.plan else None,
        "parameters": layer.parameters,
        "cache_bytes_per_token": layer_token_bytes(layer, workload),
        "projections": {
            part.name: {
                "per_head": None if part.heads is None else [part.inputs, part.outputs],
                "fused": [*part.fused],
            }
            for part in layer.projections
        },
    }
