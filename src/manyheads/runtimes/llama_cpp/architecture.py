"""Which of llama.cpp's architectures states a model, and where each head goes in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.models.families import family_name
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.windows import is_windowed
from manyheads.runtimes.shapes import LLAMA_CPP_FAMILIES, ShapeRules, shape_rules
from manyheads.units import format_bytes

_CACHE_VALUE_BYTES = 2  # llama.cpp's default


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
    """The architecture that keeps the most of an edit's saving. What none can express is refused by name."""
    config = hooked.config_fields()
    family = family_name(config["model_type"])
    _require_expressible(hooked, family, config)
    layers = _slots(hooked.layers, shape_rules("llama.cpp", config))
    d_head = hooked.layers[0].d_head
    notes = _padding_notes(hooked, layers)

    context = hooked.context
    window = _sliding_window(family, config)
    if window is not None and window < context:
        context = window
        notes.append(
            f"llama.cpp has no sliding window for this family, so the file states a context of {window:,} tokens, "
            "the window's length. Up to that length the two models are the same."
        )
    return Architecture(_name(family, config, layers, d_head), layers, d_head, context, notes)


def _require_expressible(hooked: HookedModel, family: str, config: Mapping[str, Any]) -> None:
    if is_windowed(hooked.layers):
        raise ManyheadsError(
            f"{hooked.name} has a window for each head, which llama.cpp cannot express; export the model from "
            "before `window`, or shrink its cache with `share --for llama.cpp`"
        )
    if family not in LLAMA_CPP_FAMILIES:
        reason = f"is a {family}, and only {', '.join(LLAMA_CPP_FAMILIES)} are written as GGUF"
    elif hooked.kind != Kind.CAUSAL:
        reason = f"is a {hooked.kind}, and only causal language models are written as GGUF"
    elif not hooked.causal:
        reason = "attends in both directions, and only causal language models are written as GGUF"
    elif config["hidden_act"] not in ("silu", "swish"):
        reason = f"has the activation {config['hidden_act']}, and llama.cpp computes this family with silu"
    elif family == "qwen3" and config["attention_bias"]:
        reason = "has attention_bias, which llama.cpp's qwen3 lacks"
    else:
        return
    raise ManyheadsError(f"{hooked.name} {reason}; use --to onnx")


def _name(family: str, config: Mapping[str, Any], layers: Sequence[LayerSlots], d_head: int) -> str:
    if family == "qwen3":
        return "qwen3"
    if len({(len(layer.heads), len(layer.kv_heads)) for layer in layers}) > 1:
        return "deci"
    # llama.cpp's qwen2 wants its heads to fill the width. With fewer, it is a llama with biases.
    if family == "qwen2" and len(layers[0].heads) * d_head == config["hidden_size"]:
        return "qwen2"
    return "llama"


def _sliding_window(family: str, config: Mapping[str, Any]) -> int | None:
    slides = family == "mistral" or "sliding_attention" in (config.get("layer_types") or [])
    return config.get("sliding_window") if slides else None


def _slots(layers: Sequence[Layer], rules: ShapeRules) -> list[LayerSlots]:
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
    cache = format_bytes(2 * kv_heads * d_head * _CACHE_VALUE_BYTES)
    return [
        f"llama.cpp cannot state this shape, so it was padded with silent heads: {heads:,} more heads and "
        f"{kv_heads:,} more KV heads. The output is the same, at a cost of {parameters:,} parameters "
        f"({parameters / hooked.parameter_count():.1%} of the model) and {cache} of cache a token. Edit with "
        "--for llama.cpp to need no padding."
    ]
