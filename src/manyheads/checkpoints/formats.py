"""The forms in which an edited model can be stated: a stock config where one fits, else the bundled file."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from manyheads.heads import layer_name
from manyheads.models.bundled import modeling_manyheads as bundled
from manyheads.models.families import family_name
from manyheads.models.kinds import AUTO_CLASSES
from manyheads.models.layers import Layer, blocks_path, even_groups, family_of
from manyheads.models.rebuilding import stock_class_of
from manyheads.models.weights.views import bias_columns, spec_of
from manyheads.record import RECORD_VERSION, read_record


@dataclass(frozen=True)
class CheckpointFormat:
    model_class: Any
    config: Any
    replacements: dict[str, Tensor] = field(
        default_factory=dict
    )  # changed or new tensors, but for Q, K, V and O

    @property
    def name(self) -> str:
        return "bundled" if self.model_class.__name__.startswith(bundled.PREFIX) else "stock"


def current_format(model: Any) -> CheckpointFormat:
    """The form that a model already has, with our own copy of the bundled classes."""
    stock = stock_class_of(model)
    if stock is type(model):
        return CheckpointFormat(stock, copy.deepcopy(model.config))
    return _form(model, bundled.reshaped_class(stock), _fields(model) | {"auto_map": model.config.auto_map})


def choose_format(model: Any, layers: Sequence[Layer], source: str) -> CheckpointFormat:
    """The first form that can state these layers. `model.config` still describes the model before the edit."""
    stock = stock_class_of(model)
    earlier = read_record(model.config) or {"source": source, "edits": []}
    fields = _fields(model) | {"manyheads": copy.deepcopy(earlier) | _layout(model, layers)}
    for model_class, changes, replacements in _stock_candidates(model, layers, stock):
        changed = copy.deepcopy(fields)
        changed.get("text_config", changed).update(changes)
        for entry in changed["manyheads"]["layers"].values():
            entry["bias_columns"] = list(range(len(entry["heads"])))
        try:
            return _form(model, model_class, changed, replacements)
        # Each config class validates in its own way; Llama's wants heads to divide the width.
        except Exception:
            continue
    return _form(model, bundled.reshaped_class(stock), fields | {"auto_map": _auto_map(stock)})


def has_stock_uniform_shape(model: Any) -> bool:
    family = family_of(model)
    return bool(family and family.free_head_count) or shares_position_bias(model)


def shares_position_bias(model: Any) -> bool:
    """Whether a stock config can only drop the same heads from every layer of a stack."""
    return bool(_position_biases(model))


def _position_biases(model: Any) -> dict[str, Tensor]:
    return {name: table for name, table in model.named_parameters() if "relative_attention_bias" in name}


def _fields(model: Any) -> dict[str, Any]:
    dropped = ("model_type", "auto_map", "architectures")
    return {name: value for name, value in model.config.to_dict().items() if name not in dropped}


def _form(
    model: Any, model_class: Any, fields: dict[str, Any], replacements: dict[str, Tensor] | None = None
) -> CheckpointFormat:
    config = model_class.config_class.from_dict(fields | {"architectures": [model_class.__name__]})
    config._attn_implementation = model.config._attn_implementation
    return CheckpointFormat(model_class, config, replacements or {})


def _layout(model: Any, layers: Sequence[Layer]) -> dict[str, Any]:
    def entry(layer: Layer) -> dict[str, Any]:
        spec = spec_of(layer)
        block = f"{blocks_path(model, spec)}.{layer.index}"
        return {
            "heads": list(layer.head_ids),
            "kv_of_head": list(layer.kv_of_head),
            "original_heads": layer.original_count,
            "bias_columns": list(bias_columns(layer)),
            "attention": f"{block}.{spec.attention}",
            "qkv": list(spec.qkv),
            "out": f"{block}.{spec.out}",
        }

    entries = {layer_name(spec_of(layer).stack, layer.index): entry(layer) for layer in layers}
    return {"format_version": RECORD_VERSION, "d_head": layers[0].d_head, "layers": entries}


def _stock_candidates(
    model: Any, layers: Sequence[Layer], stock: Any
) -> Iterator[tuple[Any, dict[str, Any], dict[str, Tensor]]]:
    config, family = model.config, family_of(model)
    heads, kv_heads = len(layers[0].head_ids), layers[0].kv_heads
    if family is None or not heads or heads % kv_heads:
        return
    if any(layer.kv_of_head != even_groups(heads, kv_heads) for layer in layers):
        return
    if family.free_head_count:
        counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": layers[0].d_head}
        yield stock, counts, {}
        # A Llama without biases is a Mistral without a window, and Mistral takes any number of heads.
        twin = getattr(transformers, stock.__name__.replace("Llama", "Mistral"), None)
        if (
            family_name(config.model_type) == "llama"
            and twin
            and not (config.attention_bias or config.mlp_bias)
        ):
            yield twin, counts | {"sliding_window": None}, {}
    elif kv_heads == heads and shares_position_bias(model):
        columns = {(spec_of(layer).stack, bias_columns(layer)) for layer in layers if layer.stack != "cross"}
        kept = dict(columns)
        if len(kept) == len(columns):
            tables = {
                name: table.detach()[:, list(kept["dec" if "decoder." in name else "enc"])]
                for name, table in _position_biases(model).items()
            }
            yield stock, {"num_heads": heads}, tables
    elif all(layer.original_count == heads for layer in layers):
        if kv_heads == (1 if family.only_if == "multi_query" else heads):
            yield stock, {}, {}
        elif kv_heads == 1:
            yield from _multi_query_candidates(model, stock)


def _multi_query_candidates(
    model: Any, stock: Any
) -> Iterator[tuple[Any, dict[str, Any], dict[str, Tensor]]]:
    """A GPT-2 with one KV head is a GPTBigCode."""
    config, name = model.config, stock.__name__.replace("GPT2LMHeadModel", "GPT2ForCausalLM")
    twin = getattr(transformers, name.replace("GPT2", "GPTBigCode"), None)
    if family_name(config.model_type) == "gpt2" and twin and not config.scale_attn_by_inverse_layer_idx:
        unused_mask = torch.ones(config.n_positions, config.n_positions, dtype=torch.bool).tril()
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        yield twin, {"multi_query": True}, {f"{prefix}bias": unused_mask}


def _auto_map(stock: Any) -> dict[str, str]:
    """Every task head of the family, so that an edited encoder can be fine-tuned for any of them."""
    model_type = stock.config_class.model_type
    classes = {auto: names[model_type] for auto, (_, names) in AUTO_CLASSES.items() if model_type in names}
    classes["AutoConfig"] = stock.config_class.__name__
    module = bundled.__name__.rpartition(".")[2]
    return {auto: f"{module}.{bundled.PREFIX}{name}" for auto, name in classes.items()}
