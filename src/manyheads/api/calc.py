"""`calc`: the shapes, parameters, FLOPs and cache of attention, with no weights loaded."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from html import escape
from typing import TYPE_CHECKING, Any

from manyheads.api.result import Result
from manyheads.calculator.configs.describe import describe_attention
from manyheads.calculator.configs.gguf_header import describe_gguf
from manyheads.calculator.costs import Costs, Workload, count_alike, parse_dtype
from manyheads.calculator.designs import Design, compare_designs
from manyheads.calculator.layers import AttentionLayer, ModelShape
from manyheads.calculator.overrides import ShapeOverrides
from manyheads.calculator.summary import Section, find_notes, find_warnings, layer_token_bytes, summarise
from manyheads.errors import ManyheadsError
from manyheads.files.config import is_adapter, read_config
from manyheads.files.gguf_header import is_gguf, read_gguf_header
from manyheads.files.hub import is_hub_name
from manyheads.report.tables import html_table
from manyheads.units import format_bytes, parse_bytes, parse_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_CONTEXT = 4096
_LIMIT = 10**9


class Calculation(Result):
    """What `calc` found. `to_dict()` holds the rest: each layer, the other designs, what fits in `memory`."""

    def __init__(self, shape: ModelShape, workload: Workload, memory: int | None) -> None:
        self._shape = shape
        self._memory = memory
        self._costs = Costs(count_alike(shape.layers), workload, shape.state_bytes)
        self._designs = compare_designs(self._costs)
        self.d_head = _head_shape(self._costs)["d_head"]
        self.attention_parameters_per_layer = _common(layer.parameters for layer in self._costs.layers)
        self.attention_parameters = self._costs.parameters
        self.flops_per_token = self._costs.flops_per_token
        self.cache_bytes_per_token = self._costs.bytes_per_token
        self.cache_bytes = self._costs.cache_bytes
        self.state_bytes = workload.batch * shape.state_bytes
        self.notes = find_notes(shape)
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
        return summarise(self._shape, self._costs, self._designs, self._memory)

    def _remarks(self) -> list[str]:
        return [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)]

    def _repr_html_(self) -> str:
        tables = (
            f"<h4>{escape(part.title)}</h4>{html_table(part.header, part.rows, filter(None, [part.caption]))}"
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
            "notes": self.notes,
            "warnings": self.warnings,
        }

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
    revision: str | None = None,
    encoding: str | None = None,
) -> Calculation:
    """Work out attention's shapes, parameters, FLOPs and cache, beside those of MHA, GQA and MQA.

    `model` is a Hub name, a folder, a config.json, a GGUF file, a loaded model, or its config as an object or a dict.
    Without it, give `d_model` and `heads`; with it, the numbers replace the model's own.
    `context` defaults to the model's longest. `memory`, such as "24GiB", asks what fits in such a cache.
    """
    overrides = ShapeOverrides.parse(
        d_model=d_model, heads=heads, kv_heads=kv_heads, d_head=d_head, layers=layers
    )
    workload = Workload(_DEFAULT_CONTEXT, _limited(batch, "batch"), parse_dtype(dtype))
    tokens = None if context is None else _limited(context, "context")
    source_tokens = None if source_context is None else _limited(source_context, "source_context")
    size = None if memory is None else parse_bytes(memory, "memory")
    if revision is not None and not (isinstance(model, str) and is_hub_name(model)):
        raise ManyheadsError("--revision is for a model that is named on the Hub; leave it out")

    shape = overrides.build() if model is None else overrides.apply(_shape_of(model, revision, encoding))
    workload = replace(workload, context=tokens or shape.max_context or workload.context)
    if any(layer.cross for layer in shape.layers):
        workload = replace(workload, source_context=source_tokens or shape.source_context or workload.context)
    elif source_tokens:
        raise ManyheadsError("source_context is for cross-attention, and this model has none; leave it out")
    return Calculation(shape, workload, size)


def _shape_of(model: object, revision: str | None, encoding: str | None) -> ModelShape:
    if not isinstance(model, str | os.PathLike):
        return describe_attention(_config_of(model))
    if is_gguf(model):
        return describe_gguf(read_gguf_header(model))
    config = read_config(model, revision, encoding=encoding)
    if not is_adapter(config):
        return describe_attention(config)
    base = str(config["base_model_name_or_path"])
    shape = describe_attention(read_config(base))
    return replace(
        shape, notes=(f"This is an adapter; the figures are those of its base, {base}.", *shape.notes)
    )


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
