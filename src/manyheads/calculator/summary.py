"""The calculator's answer in words and tables, for the terminal and for notebooks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from manyheads.calculator.costs import BLOCK, BLOCK_TYPES, Costs, Workload
from manyheads.calculator.designs import Design
from manyheads.calculator.layers import AttentionLayer, ModelShape
from manyheads.units import format_bytes

NARROW_HEAD = 32


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    commands: Sequence[tuple[str, str]] = ()  # each after its name


def find_notes(shape: ModelShape) -> list[str]:
    layers = shape.layers
    notes = list(shape.notes)
    if not layers:
        notes.append("This model has no attention layers, so it has no cache that grows.")
    elif not any(layer.keeps_cache for layer in layers):
        notes.append("An encoder-only model caches nothing: it reads the whole input in one pass.")
    if any(layer.latent and not layer.latent.expanded for layer in layers):
        notes.append("Latent attention caches one latent and one RoPE key per token, which all heads read.")
    if any(layer.reads_earlier_cache for layer in layers):
        notes.append("Layers that cache nothing read an earlier layer's keys and values.")
    if any(layer.reuses_weights for layer in layers):
        notes.append("Some layers run the weights of an earlier layer again. Those are counted once.")
    if any(layer.plan for layer in layers):
        notes.append(
            "Some KV heads keep only the first few tokens and a window exactly, and round or drop the rest. The cache "
            "per token is the mean over the context. The other designs have no such windows."
        )
    if shape.state:
        notes.append(
            f"{shape.state.layers} linear-attention, state-space or convolution layers keep a fixed state of "
            f"{format_bytes(shape.state_bytes)} for each sequence, with recurrent states in 32 bits and convolution "
            "inputs in 16. It is listed apart from the cache, and counts against --memory."
        )
    return notes


def find_warnings(shape: ModelShape, workload: Workload) -> list[str]:
    warnings = []
    narrowest = min((layer.d_head for layer in shape.layers if layer.heads), default=NARROW_HEAD)
    if narrowest < NARROW_HEAD:
        warnings.append(
            f"Heads of width {narrowest} are very narrow: a head's scores have rank {narrowest} at most, "
            "which limits the patterns that it can form. Most models use 64 to 256; use fewer heads or a "
            "larger d_head."
        )
    if shape.max_context and workload.context > shape.max_context:
        warnings.append(f"The config gives {shape.max_context:,} positions, fewer than this context.")
    widths = [width for layer in shape.layers for width in (layer.d_head, layer.d_value) if width % BLOCK]
    if workload.dtype in BLOCK_TYPES and widths:
        warnings.append(
            f"llama.cpp has no {workload.dtype} cache for a width of {widths[0]}, but for multiples of {BLOCK}."
        )
    return warnings


def summarise(
    shape: ModelShape, costs: Costs, designs: Sequence[Design], memory: int | None
) -> list[Section]:
    if not designs:
        fits = (
            [_fits([Design("no attention", costs, True)], costs, memory)]
            if memory and costs.state_bytes
            else []
        )
        return [_totals(costs), *fits]
    sections = [_layers(shape, costs), _projections(shape), _totals(costs), _designs(designs, costs)]
    if memory is not None and costs.whole_token_bytes:
        sections.append(_fits(designs, costs, memory))
    return sections


def _layers(shape: ModelShape, costs: Costs) -> Section:
    alike = defaultdict(list)
    for layer in shape.layers:
        alike[replace(layer, index=0, reuses_weights=False)].append(layer)
    header = ["Layers", "Heads", "KV heads", "d_head", "Window", "Parameters", "Cache/token"]
    rows = [
        [
            _span(layers),
            str(layer.heads),
            "latent" if layer.latent else str(layer.kv_heads),
            str(layer.d_head) if layer.d_head == layer.d_value else f"{layer.d_head}/{layer.d_value}",
            _window(layer),
            f"{layer.parameters:,}",
            format_bytes(layer_token_bytes(layer, costs.workload)),
        ]
        for layer, layers in alike.items()
    ]
    if not any(map(_window, alike)):
        column = header.index("Window")
        for row in (header, *rows):
            del row[column]
    uneven = any(layer.d_head != layer.d_value for layer in alike)
    caption = "d_head is that of queries and keys / that of values." if uneven else ""
    return Section(f"Each attention layer, at d_model {shape.layers[0].d_model}", header, rows, caption)


def layer_token_bytes(layer: AttentionLayer, workload: Workload) -> int:
    tokens = workload.context if layer.plan else 1
    return round(layer.cache_bytes(tokens, workload.number_bytes) / tokens)


def _window(layer: AttentionLayer) -> str:
    """For heads with windows of their own: "2 of 3: 32-128"."""
    own = [keep.window for keep in layer.plan.keeps if keep.window] if layer.plan else []
    if not own:
        return f"{layer.window:,}" if layer.window else ""
    span = f"{min(own)}" if min(own) == max(own) else f"{min(own)}-{max(own)}"
    return span if len(own) == layer.kv_heads else f"{len(own)} of {layer.kv_heads}: {span}"


def _span(layers: Sequence[AttentionLayer]) -> str:
    first = layers[0]
    last = layers[-1]
    if first is last:
        return first.name
    if last.index - first.index == len(layers) - 1:
        return f"{first.name}-L{last.index}"
    return f"{first.name}, L{last.index}" if len(layers) == 2 else f"{first.name} +{len(layers) - 1} more"


def _projections(shape: ModelShape) -> Section:
    layer = next(layer for layer in shape.layers if layer.heads)
    rows = [
        [
            part.name,
            "shared" if part.heads is None else str(part.heads),
            "" if part.heads is None else _matrix(part.inputs, part.outputs),
            _matrix(*part.fused),
            f"{part.parameters:,}",
        ]
        for part in layer.projections
    ]
    caption = f"Q, K and V fuse into one matrix of {_matrix(*layer.fused_qkv)}. " if layer.fused_qkv else ""
    return Section(
        f"Projections of {layer.name}, as inputs x outputs",
        ["Matrix", "Heads", "Per head", "Fused", "Parameters"],
        rows,
        f"{caption}Biases are not counted.",
    )


def _totals(costs: Costs) -> Section:
    workload = costs.workload
    rows = [
        ["Parameters", _short(costs.parameters), f"{costs.parameters:,}"],
        ["FLOPs per token", _short(costs.flops_per_token), f"{costs.flops_per_token:,}"],
    ]
    sizes = {"Cache per token": costs.bytes_per_token}
    if any(layer.cached_values and (layer.window or layer.plan) for layer in costs.layers):
        sizes["  once the windows are full"] = costs.bytes_per_token_past_window
        sizes["Cache, capped by the windows"] = costs.cache_bytes
        sizes["Cache, uncapped"] = costs.uncapped_cache_bytes
    else:
        sizes["Cache"] = costs.cache_bytes
    if costs.cross_bytes_per_token:
        sizes["Cross cache per source token"] = costs.cross_bytes_per_token
        sizes[f"Cross cache, {workload.source_context:,} source tokens"] = costs.cross_cache_bytes
    if costs.state_bytes:
        sizes["Fixed state per sequence"] = costs.state_bytes
        sizes["Fixed state"] = workload.batch * costs.state_bytes
    rows += [[name, format_bytes(size), f"{size:,}"] for name, size in sizes.items()]
    title = f"All attention, at context {workload.context:,}, batch {workload.batch:,}, {workload.dtype}"
    return Section(title, ["Total", "About", "Exactly"], rows)


def _designs(designs: Sequence[Design], actual: Costs) -> Section:
    caches = bool(actual.whole_token_bytes)
    rows = []
    for design in designs:
        costs = design.costs
        rows.append([_label(design), _short(costs.parameters), _short(costs.flops_per_token)])
        if caches:
            crossover = _count(costs.crossover_context, "never")
            rows[-1] += [format_bytes(costs.bytes_per_token), format_bytes(costs.cache_bytes), crossover]
    header = ["Design", "Parameters", "FLOPs", *(["Cache/token", "Cache", "Crossover"] if caches else [])]
    caption = "* is this model. GQA-n has n KV heads."
    if caches:
        caption += (
            " From the crossover context on, the cache outgrows the attention weights in the same dtype."
        )
    return Section("Side by side", header, rows, caption)


def _fits(designs: Sequence[Design], actual: Costs, memory: int) -> Section:
    workload = actual.workload
    return Section(
        f"What fits in a cache of {format_bytes(memory)}",
        ["Design", f"Context, at batch {workload.batch:,}", f"Batch, at context {workload.context:,}"],
        [
            [
                _label(design),
                *(_count(fit(memory), "any") for fit in (design.costs.max_context, design.costs.max_batch)),
            ]
            for design in designs
        ],
    )


def _label(design: Design) -> str:
    return f"{design.name} *" if design.current else design.name


def _count(count: int | None, otherwise: str) -> str:
    return otherwise if count is None else f"{count:,}"


def _matrix(rows: int, columns: int) -> str:
    return f"{rows} x {columns}"


def _short(count: int) -> str:
    units = ("", " k", " M", " G", " T", " P")
    power = 0
    while power < len(units) - 1 and round(count / 1000**power, 2) >= 1000:
        power += 1
    return f"{count / 1000**power:,.2f}{units[power]}" if power else str(count)
