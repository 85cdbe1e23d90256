"""Which of llama.cpp's architectures holds a model, and where each head goes in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.models.families import family_name
from manyheads.models.kinds import Kind
from manyheads.models.layers import plan_of
from manyheads.models.model import HookedModel
from manyheads.plan import LayerPlan
from manyheads.runtimes.llama_cpp.runtime import LlamaCpp
from manyheads.runtimes.shapes import ShapeRules
from manyheads.units import format_bytes


@dataclass(frozen=True)
class LayerSlots:
    """For each head in the file, the index of the layer's head that fills it, or None for a silent one.

    A silent head has only zero weights, so it changes nothing.
    """

    heads: list[int | None]
    kv_heads: list[int | None]


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: list[LayerSlots]
    d_head: int
    context: int
    notes: list[str]

    @property
    def rotates_neighbours(self) -> bool:
        """Whether RoPE turns dimensions 0 and 1 together, where transformers pairs a head's two halves."""
        return self.name in ("llama", "deci")


def choose_architecture(hooked: HookedModel) -> Architecture:
    """The architecture that keeps the most of an edit's saving."""
    config = hooked.config_fields()
    family = family_name(config["model_type"])
    if hooked.kind != Kind.CAUSAL or not hooked.causal:
        reason = "attends in both directions" if hooked.kind == Kind.CAUSAL else f"is a {hooked.kind}"
        raise ManyheadsError(
            f"{hooked.name} {reason}, and only causal language models are written as GGUF; use --to onnx"
        )
    plan = plan_of(hooked.layers)
    layers = _slots(plan.layers, LlamaCpp().shape_rules(config))
    d_head = plan.layers[0].d_head
    notes = _padding_notes(hooked, layers)

    context = hooked.context
    window = min(layer.sliding_window or context for layer in plan.layers)
    if window < context:
        context = window
        notes.append(
            f"llama.cpp has no sliding window for this family, so the file has a context of {window:,} tokens, "
            "the window's length. Up to that length the two models are the same."
        )
    return Architecture(_name(family, config, layers, d_head), layers, d_head, context, notes)


def _name(family: str, config: Mapping[str, Any], layers: Sequence[LayerSlots], d_head: int) -> str:
    if family == "qwen3":
        return "qwen3"
    if len({(len(layer.heads), len(layer.kv_heads)) for layer in layers}) > 1:
        return "deci"
    # llama.cpp's qwen2 wants its heads to fill the width. With fewer, it is a llama with biases.
    if family == "qwen2" and len(layers[0].heads) * d_head == config["hidden_size"]:
        return "qwen2"
    return "llama"


def _slots(layers: Sequence[LayerPlan], rules: ShapeRules) -> list[LayerSlots]:
    """Pad each layer up to equal groups, and all layers up to one shape where the rules ask for that."""
    groups = [
        [[head for head, read in enumerate(layer.kv_of_head) if read == kv] for kv in range(layer.kv_heads)]
        for layer in layers
    ]
    slots = []
    for index, own in enumerate(groups):
        if not own and rules.allows(index, 0, 0):
            slots.append(LayerSlots([], []))
            continue
        matched = groups if rules.same_in_every_layer else [own]
        kv_heads = max(1, *map(len, matched))
        size = max((len(group) for layer in matched for group in layer), default=1)
        padded = [_padded(group or [], size) for group in _padded(own, kv_heads)]
        heads = [head for group in padded for head in group]
        slots.append(LayerSlots(heads, _padded(range(len(own)), kv_heads)))
    return slots


def _padded(entries: Sequence[Any], length: int) -> list[Any]:
    return [*entries, *[None] * (length - len(entries))]


def _padding_notes(hooked: HookedModel, layers: Sequence[LayerSlots]) -> list[str]:
    heads = sum(layer.heads.count(None) for layer in layers)
    kv_heads = sum(layer.kv_heads.count(None) for layer in layers)
    if not heads:
        return []
    d_head = hooked.layers[0].d_head
    parameters = 2 * (heads + kv_heads) * d_head * hooked.d_model
    cache = format_bytes(int(2 * kv_heads * d_head * LlamaCpp.cache_types[0].number_bytes))
    return [
        f"llama.cpp cannot load this shape, so it was padded with silent heads: {heads:,} more heads and "
        f"{kv_heads:,} more KV heads. The output is the same, at a cost of {parameters:,} parameters "
        f"({parameters / hooked.parameter_count():.1%} of the model) and {cache} of cache a token. Edit with "
        "--for llama.cpp to need no padding."
    ]
